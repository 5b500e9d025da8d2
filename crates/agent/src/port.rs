//! The virtio-console port that carries the channel to the host.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use ramet_protocol::PORT_NAME;
use ramet_protocol::event_loop::{Interest, Ready, Source, WatchList};
use ramet_protocol::mux::{CHUNK, Mux};

use crate::boot::{PROBE_TIMEOUT, sorted_entries};
use crate::support::{Context, wait_for};

/// The driver hands over one page at a time.
const PAGE: usize = 4096;

pub struct Port(Source<File>);

impl Port {
    pub fn open() -> io::Result<Self> {
        let find = || {
            let named = |port: &Path| {
                fs::read_to_string(port.join("name")).is_ok_and(|name| name.trim() == PORT_NAME)
            };
            let port = sorted_entries("/sys/class/virtio-ports").into_iter().find(|p| named(p))?;
            let device = Path::new("/dev").join(port.file_name()?);
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(device).ok()
        };
        let port =
            wait_for(PROBE_TIMEOUT, find).cannot(format_args!("open the port {PORT_NAME}"))?;
        Ok(Self(Source::new(port)))
    }

    pub fn watch<'a>(&'a self, mux: &Mux, list: &mut WatchList<'a>) {
        let mut interest = Interest::IN;
        interest.set(Interest::OUT, !mux.output().is_empty());
        list.watch(&self.0, interest);
    }

    pub fn receive(&mut self, mux: &mut Mux, ready: &Ready) -> io::Result<()> {
        if !ready.readable(&self.0) {
            return Ok(());
        }
        let mut page = [0; PAGE];
        for _ in 0..2 * CHUNK / PAGE {
            match (&*self.0).read(&mut page) {
                // Until the host opens its end, every wait reports a hang-up at once.
                Ok(0) => {
                    std::thread::sleep(Duration::from_millis(1));
                    break;
                }
                Ok(count) => mux.feed(&page[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).cannot("read from the host"),
            }
        }
        Ok(())
    }

    pub fn send(&mut self, mux: &mut Mux) -> io::Result<()> {
        while !mux.output().is_empty() {
            match (&*self.0).write(mux.output()) {
                Ok(0) => break,
                Ok(count) => mux.sent(count),
                // The driver's buffer is missing only until the OOM killer has done its work.
                Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::OutOfMemory) => {
                    break;
                }
                Err(error) => return Err(error).cannot("write to the host"),
            }
        }
        Ok(())
    }
}
