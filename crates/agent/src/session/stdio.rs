//! The pipes or the terminal between the agent and a command.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use ramet_protocol::service::{Exec, TerminalSize};
use rustix::fs::{OFlags, Uid};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::Winsize;

/// The agent's ends, which never block.
#[derive(Default)]
pub struct Near {
    pub input: Option<OwnedFd>,
    pub output: Option<OwnedFd>,
    pub errors: Option<OwnedFd>,
}

/// The command's ends: none, one for all three, or one each.
pub struct Far(Vec<OwnedFd>);

impl Far {
    pub fn or<'a>(&'a self, null: BorrowedFd<'a>) -> [BorrowedFd<'a>; 3] {
        std::array::from_fn(|index| self.0.get(index).or(self.0.first()).map_or(null, AsFd::as_fd))
    }
}

pub fn open(exec: &Exec, uid: u32) -> io::Result<(Near, Far)> {
    let (near, far) = match exec.terminal {
        Some(size) => terminal(size)?,
        None if exec.detach => (Near::default(), Vec::new()),
        None => pipes()?,
    };
    for end in [&near.input, &near.output, &near.errors].into_iter().flatten() {
        rustix::fs::fcntl_setfl(end, OFlags::NONBLOCK)?;
    }
    // Only their owner can open them again, as `/dev/stdout` and the like do.
    for end in far.iter().filter(|_| uid != 0) {
        rustix::fs::fchown(end, Some(Uid::from_raw(uid)), None)?;
    }
    Ok((near, Far(far)))
}

pub fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

fn pipes() -> io::Result<(Near, Vec<OwnedFd>)> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let ((stdin, input), (output, stdout), (errors, stderr)) = (pipe()?, pipe()?, pipe()?);
    let near = Near { input: Some(input), output: Some(output), errors: Some(errors) };
    Ok((near, vec![stdin, stdout, stderr]))
}

fn terminal(size: TerminalSize) -> io::Result<(Near, Vec<OwnedFd>)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize(&master, size)?;
    let far = pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((Near { input: Some(master.try_clone()?), output: Some(master), errors: None }, vec![far]))
}
