//! A process that has `probe`'s COM1 on its stdin and stdout.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use ramet_probe::{Duplex, Probe};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

use super::payload::Payload;
use super::process::Process;
use super::workload::Question;

pub struct Guest {
    // Declared first, so that the process ends before its console closes.
    pub process: Process,
    pub probe: Probe<Duplex<TimeoutReader, File>>,
}

impl Guest {
    /// Spawns a command on pipes. `end` is the signal that it gets when the guest is dropped.
    pub fn on_pipes(command: &mut Command, end: Signal) -> Result<Self> {
        let mut process =
            Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()), end)?;
        let output = process.child.stdout.take().context("no stdout")?;
        let input = process.child.stdin.take().context("no stdin")?;
        Ok(Self::new(process, output.into(), input.into()))
    }

    /// Spawns a command on a raw terminal, for a VMM that takes no input from a pipe.
    pub fn on_terminal(command: &mut Command, end: Signal) -> Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        pty::unlockpt(&ours)?;
        let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
        let mut settings = termios::tcgetattr(&theirs)?;
        settings.make_raw();
        termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
        let process = Process::spawn(command.stdin(theirs.try_clone()?).stdout(theirs), end)?;
        Ok(Self::new(process, ours.try_clone()?, ours))
    }

    fn new(process: Process, output: OwnedFd, input: OwnedFd) -> Self {
        Self { process, probe: Probe::new(Duplex(TimeoutReader(output.into()), input.into())) }
    }

    pub fn ask(&mut self, question: Question) -> Result<()> {
        question.send(&mut self.probe)?;
        self.expect(question)
    }

    /// Waits for the answer to a question that was sent already.
    pub fn expect(&mut self, question: Question) -> Result<()> {
        question.check(&self.probe.receive()?)
    }

    /// Brings a guest that has just been started to the state that is snapshotted.
    pub fn warm(&mut self, payload: &Payload) -> Result<()> {
        if payload.initrd.is_some() {
            self.expect(Question::PING)?;
        }
        payload.warm_up.iter().try_for_each(|question| self.ask(*question))
    }
}

/// A reader that fails, rather than hang the run, when a guest stays silent.
pub struct TimeoutReader(File);

impl Read for TimeoutReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let limit = Timespec { tv_sec: 120, tv_nsec: 0 };
        match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&limit))? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.0.read(buffer),
        }
    }
}
