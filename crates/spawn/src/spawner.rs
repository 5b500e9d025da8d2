//! The spawner process, and the handle through which a program gives it orders.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use crate::error::Error;
use crate::fork::SingleThreaded;
use crate::order::{self, Job, Order};
use crate::{binary, delegated};

pub(crate) const ROLE: &str = "__spawner";

/// A spawner that this process forked. It ends when this is dropped.
#[derive(Debug)]
pub struct ForkedSpawner(UnixStream);

impl ForkedSpawner {
    /// Call this as the first act of `main`: all that is in memory now will be in every child.
    pub fn fork<J: Job>(single_threaded: SingleThreaded) -> io::Result<Self> {
        detect_cpu_features();
        let (ours, theirs) = UnixStream::pair()?;
        single_threaded.fork(None, |single_threaded| serve::<J>(&single_threaded, &theirs))?;
        Ok(Self(ours))
    }
}

/// Starts processes through a spawner. It can be shared between threads.
#[derive(Debug)]
pub struct Spawner {
    /// The `ramet` binary, which is run when there is no spawner yet, or it has died.
    binary: PathBuf,
    /// Holds the socket of the spawner inside a delegated cgroup.
    delegated_folder: PathBuf,
    connection: Mutex<Option<UnixStream>>,
}

impl Spawner {
    pub fn new(binary: PathBuf, delegated_folder: PathBuf, forked: Option<ForkedSpawner>) -> Self {
        let connection = Mutex::new(forked.map(|forked| forked.0));
        Self { binary, delegated_folder, connection }
    }

    pub fn spawn<J: Job>(&self, order: &Order<J>) -> Result<(), Error> {
        match self.place(order) {
            // A process outside a delegated cgroup subtree may not start one inside it.
            Err(Error::Fork(error))
                if error.kind() == io::ErrorKind::PermissionDenied
                    && order.cgroup.folder.is_some() =>
            {
                delegated::place(&self.binary, &self.delegated_folder, order)
            }
            outcome => outcome,
        }
    }

    fn place<J: Job>(&self, order: &Order<J>) -> Result<(), Error> {
        let mut connection = self.connection.lock().expect("no holder panics");
        let mut outcome = connection.as_ref().map(|socket| order::place(order, socket));
        // An order that could not even be sent is safe to give again, to a new spawner.
        if let Some(Err(Error::Spawner(error))) = &outcome
            && error.kind() == io::ErrorKind::BrokenPipe
        {
            outcome = None;
        }
        let outcome = match outcome {
            Some(outcome) => outcome,
            None => order::place(order, connection.insert(self.run_binary()?)),
        };
        if let Err(Error::Spawner(_)) = outcome {
            *connection = None;
        }
        outcome
    }

    fn run_binary(&self) -> Result<UnixStream, Error> {
        let run = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = binary::command(&self.binary, ROLE)?;
            command.env_clear().stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
            let status = command.stderr(Stdio::null()).status()?;
            if !status.success() {
                let why = format!("it ended with {status}; is it the `ramet` of this release?");
                return Err(io::Error::other(why));
            }
            Ok(ours)
        };
        run().map_err(|source| Error::Binary { binary: self.binary.clone(), source })
    }
}

/// Forks a spawner that takes orders on stdin. The caller then ends, so whoever ran it can reap it
/// at once.
pub fn serve_stdin<J: Job>(single_threaded: SingleThreaded) -> io::Result<()> {
    detect_cpu_features();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    single_threaded.fork(None, |single_threaded| serve::<J>(&single_threaded, &socket)).map(drop)
}

/// Fills the standard library's cache of them, which every child then inherits. Each would otherwise
/// fill its own for its first checksum, and CPUID is slow on a host that is itself a VM.
fn detect_cpu_features() {
    std::hint::black_box(std::arch::is_x86_feature_detected!("avx2"));
}

/// Takes orders until `socket` closes.
fn serve<J: Job>(single_threaded: &SingleThreaded, socket: &UnixStream) -> io::Result<()> {
    #[expect(unsafe_code, reason = "closes the parent's descriptors")]
    // SAFETY: their owners are in the parent's frames, to which a child never returns.
    unsafe { single_threaded.close_all_but(&[socket.as_raw_fd()]) }?;
    order::detach(single_threaded)?;
    // Whoever ends the parent's process group must not end us with it.
    rustix::process::setpgid(None, None)?;
    while order::take::<J>(single_threaded, socket, &[]).is_ok() {}
    Ok(())
}
