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
pub struct AgentEnds {
    pub input: Option<OwnedFd>,
    pub output: Option<OwnedFd>,
    pub errors: Option<OwnedFd>,
}

/// The command's ends.
pub enum ChildEnds {
    None,
    Terminal(OwnedFd),
    Pipes([OwnedFd; 3]),
}

impl ChildEnds {
    fn descriptors(&self) -> &[OwnedFd] {
        match self {
            Self::None => &[],
            Self::Terminal(terminal) => std::slice::from_ref(terminal),
            Self::Pipes(pipes) => pipes,
        }
    }

    /// Its stdin, stdout and stderr.
    pub fn stdio<'a>(&'a self, null: BorrowedFd<'a>) -> [BorrowedFd<'a>; 3] {
        match self {
            Self::None => [null; 3],
            Self::Terminal(terminal) => [terminal.as_fd(); 3],
            Self::Pipes(pipes) => pipes.each_ref().map(AsFd::as_fd),
        }
    }
}

pub fn open(exec: &Exec, uid: u32) -> io::Result<(AgentEnds, ChildEnds)> {
    let (agent_ends, child_ends) = match exec.terminal {
        Some(size) => terminal(size)?,
        None if exec.detach => (AgentEnds::default(), ChildEnds::None),
        None => pipes()?,
    };
    for end in [&agent_ends.input, &agent_ends.output, &agent_ends.errors].into_iter().flatten() {
        rustix::fs::fcntl_setfl(end, OFlags::NONBLOCK)?;
    }
    // Only their owner can open them again, as `/dev/stdout` and the like do.
    if uid != 0 {
        for end in child_ends.descriptors() {
            rustix::fs::fchown(end, Some(Uid::from_raw(uid)), None)?;
        }
    }
    Ok((agent_ends, child_ends))
}

pub fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

fn pipes() -> io::Result<(AgentEnds, ChildEnds)> {
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (stdin, input) = pipe()?;
    let (output, stdout) = pipe()?;
    let (errors, stderr) = pipe()?;
    let agent_ends = AgentEnds { input: Some(input), output: Some(output), errors: Some(errors) };
    Ok((agent_ends, ChildEnds::Pipes([stdin, stdout, stderr])))
}

fn terminal(size: TerminalSize) -> io::Result<(AgentEnds, ChildEnds)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    resize(&master, size)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    Ok((
        AgentEnds { input: Some(master.try_clone()?), output: Some(master), errors: None },
        ChildEnds::Terminal(slave),
    ))
}
