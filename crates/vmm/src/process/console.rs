//! The host's end of COM1: a log of bounded size, and whoever is attached.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::machine::Board;

/// Past this size the log drops its older half.
const MAX_LOG: usize = 2 << 20;
/// The guest is held while a reader is this far behind.
const MAX_BACKLOG: usize = 64 << 10;
const MAX_READERS: usize = 64;

#[derive(Default)]
pub struct Console {
    log: Option<File>,
    readers: Vec<Reader>,
    /// Input that the UART has had no room for.
    input: Vec<u8>,
}

struct Reader {
    socket: Source<UnixStream>,
    backlog: Vec<u8>,
    typing: bool,
}

impl Console {
    /// `log` is open for reading and appending.
    pub fn log_to(&mut self, log: File) {
        self.log = Some(log);
    }

    pub fn attach(&mut self, socket: UnixStream) {
        if self.readers.len() < MAX_READERS {
            self.readers.push(Reader {
                socket: Source::new(socket),
                backlog: Vec::new(),
                typing: true,
            });
        }
    }

    pub fn is_congested(&self) -> bool {
        self.readers.iter().any(|reader| reader.backlog.len() > MAX_BACKLOG)
    }

    pub fn is_drained(&self) -> bool {
        self.readers.iter().all(|reader| reader.backlog.is_empty())
    }

    pub fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        for reader in &self.readers {
            let mut interest = Interest::empty();
            interest.set(Interest::IN, reader.typing && self.input.is_empty());
            interest.set(Interest::OUT, !reader.backlog.is_empty());
            list.watch(&reader.socket, interest);
        }
    }

    pub fn pump(&mut self, board: &Board, ready: &Ready) {
        for reader in &mut self.readers {
            let has_room = self.input.is_empty() || ready.hung_up(&reader.socket);
            if reader.typing && has_room && ready.readable(&reader.socket) {
                reader.collect(&mut self.input);
            }
        }
        let taken = board.serial().send(&self.input);
        self.input.drain(..taken);
        let output = board.serial().take_output();
        self.readers.retain_mut(|reader| reader.deliver(&output) && !ready.hung_up(&reader.socket));
        // A full disk costs the log, and not the VM.
        _ = self.record(&output);
    }

    fn record(&self, output: &[u8]) -> std::io::Result<()> {
        let Some(mut log) = self.log.as_ref().filter(|_| !output.is_empty()) else { return Ok(()) };
        log.write_all(output)?;
        let length = log.stream_position()?;
        if length > MAX_LOG as u64 {
            let mut newer = vec![0; MAX_LOG / 2];
            log.read_exact_at(&mut newer, length - MAX_LOG as u64 / 2)?;
            log.set_len(0)?;
            log.write_all(&newer)?;
        }
        Ok(())
    }
}

impl Reader {
    fn collect(&mut self, input: &mut Vec<u8>) {
        let mut buffer = [0; 4096];
        match rustix::net::recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
            Ok((count @ 1.., _)) => input.extend_from_slice(&buffer[..count]),
            Err(Errno::AGAIN) => {}
            Ok(_) | Err(_) => self.typing = false,
        }
    }

    /// Returns false if the reader has gone.
    fn deliver(&mut self, output: &[u8]) -> bool {
        self.backlog.extend_from_slice(output);
        if self.backlog.is_empty() {
            return true;
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match rustix::net::send(&self.socket, &self.backlog, flags) {
            Ok(count) => _ = self.backlog.drain(..count),
            Err(Errno::AGAIN) => {}
            Err(_) => return false,
        }
        true
    }
}
