//! The end of a call that is inside the emulated host: one process for each, with a socket on stdin.

use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use ramet_emulator::Version;
use ramet_protocol::poll::{Interest, Poll};
use ramet_protocol::wire;
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use super::Request;
use crate::local::Local;
use crate::{Config, CpuSet, Result};

const CHUNK: usize = 256 << 10;

/// The caller's settings that apply inside.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub cpu_fence: Option<CpuSet>,
    pub arm_at_spawn: bool,
}

/// `ramet __service`.
pub fn serve(config: Config) -> io::Result<()> {
    let caller = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    Version::send(&caller)?;
    Version::expect(&caller)?;
    let (Settings { cpu_fence, arm_at_spawn }, request) = wire::receive(&caller)?;
    let local = Local::new(Config { cpu_fence, arm_at_spawn, ..config });
    let (stream, _lifeline) = match request {
        Request::Call(call) => return call.carry_out(&local, &caller),
        Request::Tunnel(vm) => return super::tunnel::inner_end(&local, &vm, caller),
        Request::Connect(vm, target) => {
            let stream = local.connect(vm, target);
            wire::send(&caller, &stream.as_ref().map(drop))?;
            (stream.ok(), None)
        }
        Request::BootThrowaway(new) => {
            let lifeline = local.boot_throwaway(*new);
            wire::send(&caller, &lifeline.as_ref().map(drop))?;
            (None, lifeline.ok())
        }
        Request::Run(name, options, first) => {
            let started = local.run(name, *options, first);
            wire::send(&caller, &started.as_ref().map(|(info, ..)| info))?;
            started.ok().map(|(_, stream, lifeline)| (stream, lifeline)).unzip()
        }
    };
    if let Some(stream) = stream {
        let (stream_too, caller_too) = (stream.try_clone()?, caller.try_clone()?);
        std::thread::spawn(move || {
            // Once the VM stops listening, the caller's writes must not wait for it.
            if relay(&caller_too, &stream_too).is_err() {
                _ = io::copy(&mut &caller_too, &mut io::sink());
            }
        });
        _ = relay(&stream, &caller);
    }
    // A throwaway VM lasts until the caller has gone.
    let mut poll = Poll::default();
    poll.watch(&caller, Interest::empty());
    poll.wait().map(drop)
}

fn relay(mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
}

/// Sends what `produce` writes as chunks, and then how it went.
pub(super) fn download(
    caller: &UnixStream,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> io::Result<()> {
    let mut chunks = BufWriter::with_capacity(CHUNK, Chunks(caller));
    let outcome = produce(&mut chunks);
    chunks.flush()?;
    wire::send(caller, &None::<&Bytes>)?;
    wire::send(caller, &outcome)
}

struct Chunks<'a>(&'a UnixStream);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        wire::send(self.0, &Some(Bytes::new(chunk))).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
