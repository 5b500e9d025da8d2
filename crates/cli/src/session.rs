//! Joins this process's stdio, terminal and signals to a command or a console.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use ramet_manager::{Ending, Event, Name, Process, Ramet, Stop, Throwaway};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};

use crate::flags::ExecFlags;
use crate::output;
use crate::terminal::terminal_size;

/// What must be undone however the session ends.
#[derive(Default)]
struct ToUndo {
    vm: Option<Throwaway>,
    terminal: Option<Termios>,
}

impl ToUndo {
    fn restore_terminal(&mut self) {
        if let Some(modes) = self.terminal.take() {
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes);
        }
    }

    /// Returns how the VM ended.
    fn undo(&mut self) -> Ending {
        self.restore_terminal();
        let Some(vm) = self.vm.take() else { return Ending::default() };
        vm.remove_in_background().inspect_err(|error| output::note(error)).unwrap_or_default()
    }
}

pub struct Session {
    to_undo: Arc<Mutex<ToUndo>>,
    /// The command in the guest, once it has started.
    pid: Arc<OnceLock<u32>>,
}

impl Session {
    /// `resize` is the VM whose command follows the size of our terminal.
    pub fn begin(vm: Option<Throwaway>, resize: Option<(Ramet, Name)>) -> Result<Self> {
        let session = Self {
            to_undo: Arc::new(Mutex::new(ToUndo { vm, terminal: None })),
            pid: Arc::default(),
        };
        let to_undo = session.to_undo.clone();
        let pid = session.pid.clone();
        let mut signals =
            signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])?;
        std::thread::spawn(move || {
            for signal in &mut signals {
                if signal != SIGWINCH {
                    // The lock stays held, so that the main thread does not report the VM's end.
                    let mut to_undo = to_undo.lock().expect("no holder panics");
                    to_undo.undo();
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
    pub fn command(self, process: Process, flags: &ExecFlags) -> Result<u8> {
        self.command_then(process, flags, || None)
    }

    /// `last` runs after the command, while the VM is still there, and may give an exit code for a success.
    pub fn command_then(
        self,
        mut process: Process,
        flags: &ExecFlags,
        last: impl FnOnce() -> Option<u8>,
    ) -> Result<u8> {
        if flags.interactive {
            if flags.tty {
                self.take_terminal(LocalModes::empty())?;
            }
            forward_stdin(process.stdin()?);
        }
        let exit = loop {
            match process.next_event() {
                Ok(Event::Started { pid }) => _ = self.pid.set(pid),
                Ok(Event::Stdout(bytes)) => write_through(io::stdout(), &bytes)?,
                Ok(Event::Stderr(bytes)) => write_through(io::stderr(), &bytes)?,
                Ok(Event::Ended(exit)) => break exit,
                Err(error) => {
                    let Ending { stop, log, .. } = self.end();
                    return Err(with_log(
                        stop.map_or(error.to_string(), |stop| stop.to_string()),
                        &log,
                    ));
                }
            }
        };
        self.to_undo.lock().expect("no holder panics").restore_terminal();
        let failure = last();
        self.end();
        if let Some(message) = exit.message() {
            output::note(message);
        }
        Ok(failure.filter(|_| exit.code() == 0).unwrap_or(exit.code()))
    }

    /// Lasts until the guest stops. Ctrl-C still signals us, since nothing else would end it.
    pub fn console(self, console: UnixStream) -> Result<u8> {
        self.take_terminal(LocalModes::ISIG)?;
        forward_stdin(console.try_clone()?);
        for_each_chunk(console, |chunk| write_through(io::stdout(), chunk))?;
        let Ending { stop, log, .. } = self.end();
        match stop {
            Some(Stop::Failed(why)) => Err(with_log(why, &log)),
            None if !log.is_empty() => Err(with_log("the VM ended", &log)),
            Some(Stop::PowerOff | Stop::Reset) | None => Ok(0),
        }
    }

    fn take_terminal(&self, keep: LocalModes) -> Result<()> {
        if io::stdin().is_terminal() {
            let before = termios::tcgetattr(io::stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            if !keep.is_empty() {
                raw.local_modes |= keep;
                raw.output_modes = before.output_modes;
            }
            self.to_undo.lock().expect("no holder panics").terminal = Some(before);
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(())
    }

    fn end(&self) -> Ending {
        self.to_undo.lock().expect("no holder panics").undo()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end();
    }
}

/// The VM's logs have gone with it, so this is the user's only sight of them.
fn with_log(failure: impl std::fmt::Display, log: &str) -> anyhow::Error {
    if log.is_empty() { anyhow!("{failure}") } else { anyhow!("{failure}; its log said:\n{log}") }
}

/// A guest that stops reading its input has not failed.
fn forward_stdin(mut to: impl Write + Send + 'static) {
    std::thread::spawn(move || for_each_chunk(io::stdin(), |chunk| to.write_all(chunk)));
}

/// Hands on what `from` has as soon as it has it, until it ends or fails.
fn for_each_chunk(
    from: impl Read,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut from = BufReader::with_capacity(64 << 10, from);
    while let Ok(chunk @ [_, ..]) = from.fill_buf() {
        take(chunk)?;
        let length = chunk.len();
        from.consume(length);
    }
    Ok(())
}

fn write_through(mut to: impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}
