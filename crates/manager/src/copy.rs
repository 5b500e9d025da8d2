//! Files into and out of a guest, as tar streams through tools that are built into its agent.

use std::ffi::OsStr;
use std::io::{self, BufRead, Cursor, Read, Write};
use std::path::Path;

use ramet_core::{Context, Error, ErrorKind, Result};
use ramet_protocol::service::{Event, Exec, Program};

use crate::agent::Agent;
use crate::process::{Output, Process};

const MAX_STDERR: usize = 4096;

pub fn path_in(agent: Agent, source: &Path, destination: &Path) -> Result<()> {
    source.symlink_metadata().cannot(format_args!("copy {}", source.display()))?;
    let unpack = tool(["unpack".as_ref(), destination.as_os_str(), source.as_os_str()]);
    feed(agent, unpack, |input| ramet_files::pack(source, input)).map_err(|error| {
        error.while_trying_to(format_args!("copy {} into {}", source.display(), agent.vm))
    })
}

pub fn tar_in(agent: Agent, tar: &mut dyn Read, folder: &Path) -> Result<()> {
    let unpack = tool(["unpack".as_ref(), folder.as_os_str()]);
    feed(agent, unpack, |input| copy_in_chunks(tar, input))
        .map_err(|error| error.while_trying_to(format_args!("copy into {}", agent.vm)))
}

pub fn path_out(agent: Agent, source: &Path, destination: &Path) -> Result<()> {
    let unpacked = ramet_files::unpack(pack(agent, source)?, Some(source), destination);
    unpacked.cannot(format_args!("copy {} out of {}", source.display(), agent.vm))
}

pub fn tar_out(agent: Agent, source: &Path, tar: &mut dyn Write) -> Result<()> {
    copy_in_chunks(&mut pack(agent, source)?, tar).cannot(format_args!(
        "copy {} out of {}",
        source.display(),
        agent.vm
    ))
}

/// A tar stream of `source`, which the guest makes.
fn pack(agent: Agent, source: &Path) -> Result<Stdout> {
    let info = agent.host.inspect(agent.vm)?;
    Ok(Stdout {
        process: Some(agent.exec(tool(["pack".as_ref(), source.as_os_str()]))?),
        chunk: Cursor::default(),
        stderr: Vec::new(),
        allowance: info.disk_bytes + info.memory_bytes,
    })
}

/// Runs a tool on what `produce` writes.
pub fn feed(
    agent: Agent,
    tool: Exec,
    produce: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let mut process = agent.exec(tool)?;
    let mut stdin = process.stdin()?;
    let (produced, output) = std::thread::scope(|scope| {
        let output = scope.spawn(|| process.collect());
        let produced = produce(&mut stdin);
        drop(stdin);
        (produced, output.join().expect("collecting does not panic"))
    });
    match produced {
        Err(error) if !is_hang_up(&error) => Err(Error::from_source(ErrorKind::Failed, error)),
        // If the tool stopped reading, its output says why.
        _ => output.and_then(check_exit),
    }
}

/// A command that runs a tool of the agent.
pub fn tool<const N: usize>(argv: [&OsStr; N]) -> Exec {
    Exec { argv: argv.map(Into::into).into(), program: Program::Tool, ..Default::default() }
}

pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

/// Copies in pieces that are large enough for a stream to the guest.
pub fn copy_in_chunks(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut io::BufReader::with_capacity(256 << 10, from), to).and_then(|_| to.flush())
}

/// A tool explains its own failure.
fn check_exit(output: Output) -> Result<()> {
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
                self.stderr.extend(bytes.iter().take(MAX_STDERR - self.stderr.len()))
            }
            Event::Ended(exit) => {
                return check_exit(Output {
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
