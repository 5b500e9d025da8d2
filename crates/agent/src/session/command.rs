//! A running command: its input, its output, its time-out and its end.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use ramet_protocol::mux::{CHUNK, Mux, StreamId};
use ramet_protocol::service::{Event, Exec, Exit, Outcome, TerminalSize};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::process::Pid;

use super::stdio;
use super::stream::Stream;
use crate::background::Background;
use crate::children;
use crate::launch::Launcher;

/// More than a terminal buffers. Unlike a pipe, it cannot say how much it holds.
const TERMINAL_BACKLOG: usize = 128 << 10;
/// Leaves room in one frame for the event's own header.
const MAX_READ: usize = CHUNK - 16;
const END_OF_FILE: u8 = 4;

pub struct Command {
    pid: Pid,
    terminal: bool,
    input: Option<Source<OwnedFd>>,
    mid_line: bool,
    outputs: Vec<Output>,
    deadline: Option<Instant>,
    timed_out: bool,
    exit: Option<Exit>,
}

struct Output {
    fd: Source<OwnedFd>,
    event: fn(Vec<u8>) -> Event,
    /// Once the command has ended, what it left unread. Anything after that is not its own.
    left: Option<usize>,
}

impl Command {
    pub fn start(exec: &Exec, launcher: &Launcher) -> Result<Self, Exit> {
        let account = launcher.account(exec)?;
        let (agent_ends, child_ends) = stdio::open(exec, account.uid)
            .map_err(|error| Exit::Refused(format!("cannot set up input and output: {error}")))?;
        let output =
            |fd: Option<_>, event| fd.map(|fd| Output { fd: Source::new(fd), event, left: None });
        let outputs = [
            output(agent_ends.output, Event::Stdout as _),
            output(agent_ends.errors, Event::Stderr),
        ];
        Ok(Self {
            pid: launcher.start(exec, &account, child_ends.stdio(launcher.null.as_fd()))?,
            terminal: exec.terminal.is_some(),
            input: agent_ends.input.map(Source::new),
            mid_line: false,
            outputs: outputs.into_iter().flatten().collect(),
            deadline: exec.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            timed_out: false,
            exit: None,
        })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    pub fn resize(&self, size: TerminalSize) -> Outcome {
        let terminal = match self.outputs.first() {
            Some(output) if self.terminal => output,
            _ => return Err("the command has no terminal".into()),
        };
        stdio::resize(&terminal.fd, size)
            .map_err(|why| format!("cannot resize the terminal: {why}"))
    }

    pub fn detach(self, background: &mut Background) {
        if let Some(deadline) = self.deadline {
            background.kill_at(self.pid, deadline);
        }
        for output in self.outputs {
            background.drain(output.fd);
        }
    }

    /// Kills the command if it still runs. What it left in the background goes on.
    pub fn end(mut self, background: &mut Background) {
        if self.exit.is_none() {
            children::kill(self.pid);
            // Hanging up reaches a shell's jobs, which are in groups of their own.
            if self.terminal {
                self.outputs.clear();
            }
        }
        self.deadline = None;
        self.detach(background);
    }

    pub fn process_ended(&mut self, pid: Pid, exit: &Exit) {
        if pid != self.pid || self.exit.is_some() {
            return;
        }
        self.exit = Some(if self.timed_out { Exit::TimedOut } else { exit.clone() });
        self.input = None;
        self.deadline = None;
        for output in &mut self.outputs {
            output.left = Some(if self.terminal { TERMINAL_BACKLOG } else { bytes_in(&output.fd) });
        }
    }

    pub fn watch<'a>(&'a self, stream: &Stream, mux: &Mux, list: &mut WatchList<'a>) {
        self.watch_for(!mux.inbox(stream.id).is_empty(), stream.has_room(mux), list);
    }

    pub fn watch_for<'a>(&'a self, has_input: bool, has_room: bool, list: &mut WatchList<'a>) {
        if has_input && let Some(input) = &self.input {
            list.watch(input, Interest::OUT);
        }
        if let Some(deadline) = self.deadline {
            list.until(deadline);
        }
        match (has_room, &self.exit) {
            (false, _) => {}
            (true, Some(_)) => list.until(Instant::now()),
            (true, None) => {
                for output in self.outputs.iter().filter(|output| output.left.is_none()) {
                    list.watch(&output.fd, Interest::IN);
                }
            }
        }
    }

    /// Returns false once the command's end has been reported.
    pub fn pump(&mut self, stream: &mut Stream, mux: &mut Mux, ready: &Ready) -> bool {
        self.feed(stream.id, mux, ready);
        if mux.at_end(stream.id) {
            self.end_input();
        }
        self.advance(stream.has_room(mux), ready, |event| stream.send(event))
    }

    /// Reports what the command has done, and returns false once that was its end.
    pub fn advance(
        &mut self,
        has_room: bool,
        ready: &Ready,
        mut report: impl FnMut(&Event),
    ) -> bool {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.timed_out = true;
            children::kill(self.pid);
        }
        // Both outputs get a turn, or a flood on the first would starve the second.
        if has_room {
            for output in &mut self.outputs {
                output.forward(&mut report, ready);
            }
        }
        let delivered = self.outputs.iter().all(|output| output.left == Some(0));
        if delivered && let Some(exit) = &self.exit {
            report(&Event::Ended(exit.clone()));
            return false;
        }
        true
    }

    pub fn takes_input(&self) -> bool {
        self.input.is_some()
    }

    pub fn feed(&mut self, id: StreamId, mux: &mut Mux, ready: &Ready) {
        while let bytes @ [_, ..] = mux.inbox(id) {
            // Input that nothing will read is dropped, so that its sender is not held up.
            let Some(input) = &self.input else {
                mux.consume(id, bytes.len());
                continue;
            };
            match rustix::io::write(input, bytes) {
                Ok(count @ 1..) => {
                    self.mid_line = !matches!(bytes[count - 1], b'\n' | b'\r');
                    mux.consume(id, count);
                }
                Ok(0) | Err(Errno::AGAIN) if !ready.hung_up(input) => return,
                _ => self.input = None,
            }
        }
    }

    pub fn end_input(&mut self) {
        if let Some(input) = self.input.take()
            && self.terminal
        {
            // In the middle of a line, the first of these only ends the line.
            let keys: &[u8] = if self.mid_line { &[END_OF_FILE; 2] } else { &[END_OF_FILE] };
            _ = rustix::io::write(input, keys);
        }
    }
}

fn bytes_in(pipe: &OwnedFd) -> usize {
    let count = rustix::io::ioctl_fionread(pipe).unwrap_or(0);
    usize::try_from(count).unwrap_or(0)
}

impl Output {
    fn forward(&mut self, mut report: impl FnMut(&Event), ready: &Ready) {
        let wanted = match self.left {
            Some(left @ 1..) => left.min(MAX_READ),
            None if ready.readable(&self.fd) => MAX_READ,
            _ => return,
        };
        let mut bytes = Vec::with_capacity(wanted);
        match rustix::io::read(&self.fd, spare_capacity(&mut bytes)) {
            Ok(count @ 1..) => {
                self.left = self.left.map(|left| left.saturating_sub(count));
                report(&(self.event)(bytes));
            }
            Err(Errno::AGAIN) if self.left.is_none() => {}
            _ => self.left = Some(0),
        }
    }
}
