//! Joins this process's stdio, terminal and signals to a command or a console.

use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use ramet_manager::{Event, Name, Process, Ramet, Stop, TerminalSize, Throwaway};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};

use crate::output;

pub fn terminal_size() -> TerminalSize {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin()));
    let size = size.ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(TerminalSize { rows: 24, columns: 80 }, |size| TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// What must be undone however the session ends.
#[derive(Default)]
struct Borrowed {
    vm: Option<Throwaway>,
    terminal: Option<Termios>,
}

impl Borrowed {
    fn give_terminal_back(&mut self) {
        if let Some(modes) = self.terminal.take() {
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes);
        }
    }

    /// Returns why the VM had stopped, if it had.
    fn give_back(&mut self) -> Option<Stop> {
        self.give_terminal_back();
        self.vm.take()?.remove().inspect_err(|error| output::note(error)).ok()?
    }
}

/// Starts threads, so no VM may be started afterwards.
pub struct Session {
    borrowed: Arc<Mutex<Borrowed>>,
    /// The command in the guest, once it has started.
    pid: Arc<OnceLock<u32>>,
}

impl Session {
    /// `resize` is the VM whose command follows the size of our terminal.
    pub fn begin(vm: Option<Throwaway>, resize: Option<(Ramet, Name)>) -> Result<Self> {
        let session = Self {
            borrowed: Arc::new(Mutex::new(Borrowed { vm, terminal: None })),
            pid: Arc::default(),
        };
        let (borrowed, pid) = (session.borrowed.clone(), session.pid.clone());
        let mut signals =
            signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])?;
        std::thread::spawn(move || {
            for signal in &mut signals {
                if signal != SIGWINCH {
                    // The lock stays held, so that the main thread does not report the VM's end.
                    let mut borrowed = borrowed.lock().expect("no holder panics");
                    borrowed.give_back();
                    signal_hook::low_level::exit(128 + signal);
                } else if let (Some((ramet, vm)), Some(pid)) = (&resize, pid.get()) {
                    // The command may have just ended.
                    _ = ramet.resize(vm, *pid, terminal_size());
                }
            }
        });
        Ok(session)
    }

    /// Returns the command's exit code.
    pub fn command(self, process: Process, stdin: bool, tty: bool) -> Result<u8> {
        self.command_then(process, stdin, tty, || None)
    }

    /// `last` runs after the command, while the VM is still there, and may give an exit code for a success.
    pub fn command_then(
        self,
        mut process: Process,
        stdin: bool,
        tty: bool,
        last: impl FnOnce() -> Option<u8>,
    ) -> Result<u8> {
        if stdin {
            self.take_terminal(tty, LocalModes::empty())?;
            forward_stdin(process.stdin()?);
        }
        let exit = loop {
            match process.next_event() {
                Ok(Event::Started { pid }) => _ = self.pid.set(pid),
                Ok(Event::Stdout(bytes)) => write_through(io::stdout(), &bytes)?,
                Ok(Event::Stderr(bytes)) => write_through(io::stderr(), &bytes)?,
                Ok(Event::Ended(exit)) => break exit,
                Err(error) => return Err(self.end().map_or(error.into(), Into::into)),
            }
        };
        self.borrowed.lock().expect("no holder panics").give_terminal_back();
        let failure = last();
        self.end();
        exit.complaint().into_iter().for_each(output::note);
        Ok(failure.filter(|_| exit.code() == 0).unwrap_or(exit.code()))
    }

    /// Lasts until the guest stops. Ctrl-C still signals us, since nothing else would end it.
    pub fn console(self, mut console: UnixStream) -> Result<u8> {
        self.take_terminal(true, LocalModes::ISIG)?;
        forward_stdin(console.try_clone()?);
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = console.read(&mut buffer) {
            write_through(io::stdout(), &buffer[..count])?;
        }
        match self.end() {
            Some(failure @ Stop::Failed(_)) => Err(failure.into()),
            Some(Stop::PowerOff | Stop::Reset) | None => Ok(0),
        }
    }

    fn take_terminal(&self, wanted: bool, keep: LocalModes) -> Result<()> {
        if wanted && io::stdin().is_terminal() {
            let before = termios::tcgetattr(io::stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            if !keep.is_empty() {
                (raw.local_modes, raw.output_modes) = (raw.local_modes | keep, before.output_modes);
            }
            self.borrowed.lock().expect("no holder panics").terminal = Some(before);
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(())
    }

    fn end(&self) -> Option<Stop> {
        self.borrowed.lock().expect("no holder panics").give_back()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

/// Input that is already waiting goes at once, so that the guest works on it while threads start.
pub fn forward_waiting_input(mut to: impl Write) -> io::Result<()> {
    let mut buffer = [0; 4096];
    if !io::stdin().is_terminal()
        && rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|waiting| waiting > 0)
    {
        let count = rustix::io::read(io::stdin(), &mut buffer)?;
        // As below, a guest that has stopped is reported by the reader.
        _ = to.write_all(&buffer[..count]);
    }
    Ok(())
}

/// A guest that stops reading its input has not failed.
fn forward_stdin(mut to: impl Write + Send + 'static) {
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer)
            && to.write_all(&buffer[..count]).is_ok()
        {}
    });
}

fn write_through(mut to: impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}
