//! The host's end of the channel to an agent, with a socket joined to each stream.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ramet_protocol::control::Control;
use ramet_protocol::event_loop::{EventLoop, Interest, Source, WatchList};
use ramet_protocol::mux::{CHUNK, Mux, Notice, Side, StreamId};
use ramet_protocol::service::{Event, Exec, Exit, Service};
use ramet_protocol::splice::Splice;
use ramet_protocol::wire;

/// How often to call [`Channel::kick`] while nested guests may be running.
pub(crate) const KICK_INTERVAL: Duration = Duration::from_millis(200);

/// Nothing moves except while one of its methods waits.
#[derive(Debug)]
pub struct Channel {
    event_loop: EventLoop,
    socket: Source<UnixStream>,
    mux: Mux,
    splices: Vec<(StreamId, Splice)>,
    answers: VecDeque<Control>,
}

/// What a command did.
#[derive(Debug, Default)]
pub struct Run {
    /// Its stdout and stderr together.
    pub output: Vec<u8>,
    /// None if it was detached.
    pub exit: Option<Exit>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            event_loop: EventLoop::new()?,
            socket: Source::new(socket),
            mux: Mux::new(Side::Host),
            splices: Vec::new(),
            answers: VecDeque::new(),
        })
    }

    pub fn streams(&self) -> usize {
        self.splices.len()
    }

    /// Joins `socket` to a new stream.
    pub fn attach(&mut self, socket: UnixStream) -> io::Result<()> {
        let stream = self.mux.open().ok_or_else(|| io::Error::other("too many streams"))?;
        self.splices.push((stream, Splice::new(socket, stream)));
        Ok(())
    }

    /// Closes every stream, which makes the agent kill the command at its other end.
    pub fn close_streams(&mut self) {
        for (stream, _) in self.splices.drain(..) {
            self.mux.close(stream);
        }
    }

    /// Interrupts the machine, and asks nothing of it.
    ///
    /// QEMU can drop the request for an interrupt that arrives just as a nested guest enters or
    /// exits. If that was the one-shot timer, the guest is never preempted again, until some other
    /// interrupt makes QEMU look at the APIC.
    pub fn kick(&mut self) {
        if let Some(stream) = self.mux.open() {
            self.mux.close(stream);
        }
    }

    pub fn tell(&mut self, message: Control) {
        match message {
            Control::Wake(_) => {
                self.splices.clear();
                self.mux.new_epoch();
            }
            Control::Freeze => self.mux.hold(),
            Control::Thaw => self.mux.release(),
            _ => {}
        }
        self.mux.control(message);
    }

    /// Sends a control message, and waits for the agent's next.
    pub fn ask(&mut self, message: Control, timeout: Duration) -> io::Result<Control> {
        self.tell(message);
        self.next_answer(timeout)
    }

    /// Waits for the agent's next control message.
    pub fn next_answer(&mut self, timeout: Duration) -> io::Result<Control> {
        let deadline = Instant::now() + timeout;
        loop {
            if let Some(answer) = self.answers.pop_front() {
                return Ok(answer);
            }
            self.turn_before(deadline)?;
        }
    }

    /// Runs a command that takes no input.
    pub fn run(&mut self, exec: Exec, timeout: Duration) -> io::Result<Run> {
        let (mut ours, theirs) = UnixStream::pair()?;
        self.attach(theirs)?;
        wire::send(&ours, &Service::Exec(Box::new(exec)))?;
        ours.set_nonblocking(true)?;
        let deadline = Instant::now() + timeout;
        let mut bytes = Vec::new();
        let mut last_kick = Instant::now();
        while ours.read_to_end(&mut bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            if last_kick.elapsed() >= KICK_INTERVAL {
                last_kick = Instant::now();
                self.kick();
            }
            self.turn_before(deadline)?;
        }
        let mut run = Run::default();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match wire::receive(&mut rest)? {
                Event::Stdout(text) | Event::Stderr(text) => run.output.extend(text),
                Event::Ended(exit) => run.exit = Some(exit),
                Event::Started { .. } => {}
            }
        }
        Ok(run)
    }

    /// Asks the guest to power off, and waits until QEMU has hung up.
    pub fn shut_down(&mut self, timeout: Duration) -> io::Result<()> {
        self.tell(Control::Shutdown);
        let deadline = Instant::now() + timeout;
        loop {
            match self.turn_before(deadline) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::TimedOut => return Err(error),
                Err(_) => return Ok(()),
            }
        }
    }

    fn turn_before(&mut self, deadline: Instant) -> io::Result<()> {
        if Instant::now() >= deadline {
            return Err(io::Error::new(ErrorKind::TimedOut, "the agent did not answer in time"));
        }
        self.turn(None, deadline.min(Instant::now() + KICK_INTERVAL)).map(drop)
    }

    /// Waits for something to move, until `deadline` at most. Returns whether `also` is readable.
    pub fn turn(
        &mut self,
        also: Option<&Source<BorrowedFd>>,
        deadline: Instant,
    ) -> io::Result<bool> {
        let mut list = WatchList::default();
        let mut interest = Interest::IN;
        interest.set(Interest::OUT, !self.mux.output().is_empty());
        list.watch(&self.socket, interest);
        if let Some(fd) = also {
            list.watch(fd, Interest::IN);
        }
        for (_, splice) in &self.splices {
            splice.watch(&self.mux, &mut list);
        }
        list.until(deadline);
        let ready = self.event_loop.wait(list)?;

        if ready.readable(&self.socket) {
            self.receive()?;
        }
        self.splices.retain_mut(|(_, splice)| splice.pump(&mut self.mux, &ready));
        if !self.mux.output().is_empty() {
            match (&*self.socket).write(self.mux.output()) {
                Ok(count) => self.mux.sent(count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => return Err(ended()),
            }
        }
        Ok(also.is_some_and(|fd| ready.readable(fd)))
    }

    fn receive(&mut self) -> io::Result<()> {
        let mut bytes = [0; CHUNK];
        match (&*self.socket).read(&mut bytes) {
            Ok(count @ 1..) => self.mux.feed(&bytes[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return Err(ended()),
        }
        while let Some(Notice::Control(answer)) = self.mux.next_notice()? {
            if matches!(answer, Control::Frozen(Err(_))) {
                self.mux.release();
            }
            self.answers.push_back(answer);
        }
        Ok(())
    }
}

/// A command with no options.
pub(crate) fn command(argv: &[&str]) -> Exec {
    Exec { argv: argv.iter().map(Into::into).collect(), ..Exec::default() }
}

fn ended() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "QEMU has ended")
}
