//! Files into and out of a guest, as tar streams through tools that are built into its agent.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, BufRead, Cursor, Read, Write};
use std::path::Path;

use crate::error::Context;
use crate::{Error, Event, Exec, Name, Output, Process, Program, Ramet, Result};

const MAX_COMPLAINT: usize = 4096;

impl Ramet {
    /// Copies a file or a folder into a guest, placed as `cp -R` would place it. `FOLDER/.` copies
    /// only the content. Modes and links are kept, and the files belong to root.
    pub fn copy_in(&self, source: &Path, vm: &Name, destination: &Path) -> Result<()> {
        source.symlink_metadata().cannot(format_args!("copy {}", source.display()))?;
        let unpack = tool(["unpack".as_ref(), destination.as_os_str(), source.as_os_str()]);
        self.feed(vm, unpack, |input| ramet_files::pack(source, input))
            .map_err(|cause| cannot_copy(format_args!("{} into {vm}", source.display()), &cause))
    }

    /// Unpacks a tar stream into a folder of a guest.
    pub fn copy_tar_in(&self, tar: &mut dyn Read, vm: &Name, folder: &Path) -> Result<()> {
        let unpack = tool(["unpack".as_ref(), folder.as_os_str()]);
        self.feed(vm, unpack, |input| pour(tar, input))
            .map_err(|cause| cannot_copy(format_args!("into {vm}"), &cause))
    }

    /// The reverse of [`Self::copy_in`]. Whatever the guest sends, nothing is written outside
    /// `destination`, and no more than the guest could hold.
    pub fn copy_out(&self, vm: &Name, source: &Path, destination: &Path) -> Result<()> {
        let unpacked = ramet_files::unpack(self.packed(vm, source)?, Some(source), destination);
        unpacked.cannot(format_args!("copy {} out of {vm}", source.display()))
    }

    /// Writes a file or a folder of a guest as a tar stream. The guest makes it, so trust it no more than the guest.
    pub fn copy_tar_out(&self, vm: &Name, source: &Path, tar: &mut dyn Write) -> Result<()> {
        pour(&mut self.packed(vm, source)?, tar)
            .cannot(format_args!("copy {} out of {vm}", source.display()))
    }

    fn packed(&self, vm: &Name, source: &Path) -> Result<Stdout> {
        let info = self.inspect(vm)?;
        let process = self.exec(vm, tool(["pack".as_ref(), source.as_os_str()]))?;
        Ok(Stdout {
            process: Some(process),
            chunk: Cursor::default(),
            stderr: Vec::new(),
            allowance: info.disk_bytes + info.memory_bytes,
        })
    }

    /// Runs a tool on what `produce` writes.
    pub(crate) fn feed(
        &self,
        vm: &Name,
        tool: Exec,
        produce: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let mut process = self.exec(vm, tool)?;
        let mut stdin = process.stdin()?;
        let (produced, output) = std::thread::scope(|scope| {
            let output = scope.spawn(|| process.collect());
            let produced = produce(&mut stdin);
            drop(stdin);
            (produced, output.join().expect("collecting does not panic"))
        });
        match produced {
            // If the tool stopped reading, its output says why.
            Err(error) if !is_hang_up(&error) => Err(Error::failed(error)),
            _ => output.and_then(verdict),
        }
    }
}

/// Keeps the kind of `cause`, by which a caller tells a missing or paused VM from a failed copy.
fn cannot_copy(what: impl Display, cause: &Error) -> Error {
    Error::new(cause.kind(), format_args!("cannot copy {what}: {cause}"))
}

/// A command that runs a tool of the agent.
pub(crate) fn tool<const N: usize>(argv: [&OsStr; N]) -> Exec {
    Exec { argv: argv.map(Into::into).into(), program: Program::Tool, ..Default::default() }
}

pub(crate) fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

/// Copies in pieces that are large enough for a stream to the guest.
pub(crate) fn pour(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut io::BufReader::with_capacity(256 << 10, from), to).and_then(|_| to.flush())
}

/// A tool explains its own failure.
fn verdict(output: Output) -> Result<()> {
    let said = ramet_protocol::printable(String::from_utf8_lossy(&output.stderr).trim());
    let said = said.trim_start_matches("ramet-agent: ");
    output
        .success()
        .map(drop)
        .map_err(|error| if said.is_empty() { error } else { Error::failed(said) })
}

/// What a tool prints. It fails, rather than ends, if the tool does.
struct Stdout {
    process: Option<Process>,
    chunk: Cursor<Vec<u8>>,
    stderr: Vec<u8>,
    allowance: u64,
}

impl Stdout {
    fn advance(&mut self, mut process: Process) -> Result<()> {
        match process.next_event()? {
            Event::Started { .. } => {}
            Event::Stdout(bytes) => {
                let too_much =
                    || Error::failed("the guest sent more than its disk and memory can hold");
                self.allowance =
                    self.allowance.checked_sub(bytes.len() as u64).ok_or_else(too_much)?;
                self.chunk = Cursor::new(bytes);
            }
            Event::Stderr(bytes) => {
                self.stderr.extend(bytes.iter().take(MAX_COMPLAINT - self.stderr.len()))
            }
            Event::Ended(exit) => {
                return verdict(Output {
                    stdout: Vec::new(),
                    stderr: std::mem::take(&mut self.stderr),
                    exit,
                });
            }
        }
        self.process = Some(process);
        Ok(())
    }
}

impl Read for Stdout {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty()
            && let Some(process) = self.process.take()
        {
            self.advance(process).map_err(io::Error::other)?;
        }
        self.chunk.read(buffer)
    }
}
