//! The host's end of the channel to the agent.

use std::os::unix::net::UnixStream;

use ramet_devices::virtio::{Console, Transport};
use ramet_protocol::FLUSH_VERSION;
use ramet_protocol::control::{Control, Wake};
use ramet_protocol::event_loop::{Ready, WatchList};
use ramet_protocol::mux::{Mux, Notice, Side};
use ramet_protocol::splice::Splice;

use crate::error::{Error, Result};

pub struct Channel {
    mux: Mux,
    streams: Vec<Splice>,
    /// The agent's answer to the latest `Wake`, `Flush` or `Freeze`.
    answer: Option<std::result::Result<(), String>>,
    /// Answers that are due. All but the last are to questions that we gave up on.
    due: u32,
    /// The protocol version that the agent gave when it woke.
    agent_version: Option<u32>,
    /// The agent is silent, and workloads are stopped.
    pub frozen: bool,
}

impl Channel {
    pub fn new() -> Self {
        Self {
            mux: Mux::new(Side::Host),
            streams: Vec::new(),
            answer: None,
            due: 0,
            agent_version: None,
            frozen: false,
        }
    }

    /// With too many streams open, `socket` is closed.
    pub fn attach(&mut self, socket: UnixStream) {
        self.streams.extend(self.mux.open().map(|id| Splice::new(socket, id)));
    }

    /// Starts a new epoch. Streams of the old one close.
    pub fn wake(&mut self, wake: Box<Wake>) {
        *self = Self::new();
        self.ask(Control::Wake(wake));
    }

    /// Whether the agent is new enough for [`Self::flush`]. A snapshot keeps the agent it was made with.
    pub fn can_flush(&self) -> bool {
        self.agent_version.is_some_and(|version| version >= FLUSH_VERSION)
    }

    /// Asks the guest to write its file systems to disk. The vCPUs must run until the answer comes.
    /// A frozen guest stays frozen. An agent that is too old is not asked, and the answer is an error.
    ///
    /// It is safe to give up waiting, and then to freeze, thaw or capture the guest.
    pub fn flush(&mut self) {
        if self.can_flush() {
            self.ask(Control::Flush);
        } else {
            let why = "its agent is from an older Ramet, and cannot flush; run `sync` in the guest";
            self.answer = Some(Err(why.into()));
        }
    }

    pub fn freeze(&mut self) {
        self.ask(Control::Freeze);
        self.mux.hold();
    }

    pub fn thaw(&mut self) {
        self.mux.control(Control::Thaw);
        self.mux.release();
        self.frozen = false;
    }

    pub fn shut_down(&mut self) {
        self.mux.control(Control::Shutdown);
    }

    pub fn take_answer(&mut self) -> Option<std::result::Result<(), String>> {
        self.answer.take()
    }

    pub fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        for stream in &self.streams {
            stream.watch(&self.mux, list);
        }
    }

    /// An error means that the agent broke the protocol.
    pub fn pump(&mut self, port: &Transport<Console>, ready: &Ready) -> Result<()> {
        self.mux.feed(&port.drive(Console::receive).unwrap_or_default());
        let broken = |error| Error::fatal(format!("the guest's agent broke the protocol: {error}"));
        while let Some(notice) = self.mux.next_notice().map_err(broken)? {
            let answer = match notice {
                Notice::Control(Control::Awake(outcome)) => {
                    outcome.map(|version| self.agent_version = Some(version))
                }
                // The guest was captured while it was flushing, so this answers an earlier epoch.
                Notice::Control(Control::Flushed(_)) if self.agent_version.is_none() => continue,
                Notice::Control(Control::Frozen(outcome) | Control::Flushed(outcome)) => outcome,
                _ => return Err(broken(std::io::Error::other("it sent a message of the host's"))),
            };
            if self.due == 1 {
                self.answer = Some(answer);
            }
            self.due = self.due.saturating_sub(1);
        }
        self.streams.retain_mut(|stream| stream.pump(&mut self.mux, ready));
        let sent = port.drive(|port, queues| port.send(queues, self.mux.output()));
        self.mux.sent(sent.unwrap_or(0));
        Ok(())
    }

    fn ask(&mut self, question: Control) {
        self.mux.control(question);
        self.answer = None;
        self.due += 1;
    }
}
