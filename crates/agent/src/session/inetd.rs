//! A program with the stream as a socket on its stdin. Its stdout and stderr go to the console.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use ramet_protocol::event_loop::{Ready, WatchList};
use ramet_protocol::mux::{Mux, StreamId};
use ramet_protocol::service::Exec;
use ramet_protocol::splice::Splice;
use rustix::process::Pid;

use super::stream::Stream;
use crate::launch::Launcher;

pub struct Inetd {
    running: Option<Pid>,
    splice: Splice,
    agent_end: UnixStream,
    /// A splice gives up on a socket that hangs up, which would lose the last of the program's output.
    _child_end: UnixStream,
}

impl Inetd {
    pub fn start(exec: &Exec, id: StreamId, launcher: &Launcher) -> Result<Self, String> {
        let failed = |error: io::Error| format!("cannot make a socket: {error}");
        let (agent_end, child_end) = UnixStream::pair().map_err(failed)?;
        let splice = Splice::new(agent_end.try_clone().map_err(failed)?, id);
        let started = launcher.start_on_console(exec, Some(child_end.as_fd()));
        let pid = started.map_err(|exit| exit.message().unwrap_or_default())?;
        Ok(Self { running: Some(pid), splice, agent_end, _child_end: child_end })
    }

    pub fn process_ended(&mut self, pid: Pid) {
        self.running.take_if(|running| *running == pid);
    }

    pub fn end(self) {
        if let Some(pid) = self.running {
            crate::children::kill(pid);
        }
    }

    pub fn watch<'a>(&'a self, stream: &Stream, mux: &Mux, list: &mut WatchList<'a>) {
        if stream.is_flushed() {
            self.splice.watch(mux, list);
        }
    }

    /// Returns false once the stream is over, or the program is and all it wrote has been sent.
    pub fn pump(&mut self, stream: &Stream, mux: &mut Mux, ready: &Ready) -> bool {
        let open = !stream.is_flushed() || self.splice.pump(mux, ready);
        let unread = || rustix::io::ioctl_fionread(&self.agent_end).is_ok_and(|count| count > 0);
        open && (self.running.is_some() || unread())
    }
}
