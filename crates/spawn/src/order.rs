//! What a spawner is asked to start, and how it does.

use std::ffi::CStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use ramet_protocol::ipc::{self, Fd};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::fork::SingleThreaded;
use crate::log;

/// The work of one process, with every descriptor that it needs.
pub trait Job: Serialize + DeserializeOwned {
    /// What `ps` calls the process.
    fn process_name(&self) -> &'static CStr;

    fn run(self, single_threaded: SingleThreaded) -> io::Result<()>;
}

/// How a process gets into its cgroup before it does anything else.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CgroupEntry {
    /// On cgroup v2, the folder to be cloned into.
    pub folder: Option<Fd>,
    /// On v1, the `tasks` files to write itself to.
    pub tasks: Vec<Fd>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order<J> {
    pub job: J,
    pub cgroup: CgroupEntry,
    /// Becomes its stderr.
    pub log: Option<Fd>,
    /// Which events go into the log, written as for `RAMET_LOG`.
    pub log_filter: Option<String>,
}

/// The spawner's answer: the `errno` of a fork that failed.
type Answer = Result<(), i32>;

/// Has the spawner at the other end of `socket` start a process.
pub(crate) fn place<J: Job>(order: &Order<J>, socket: &UnixStream) -> Result<(), Error> {
    ipc::send(socket, order).map_err(Error::Spawner)?;
    let answer: Answer = ipc::receive(socket).map_err(Error::Spawner)?;
    answer.map_err(|errno| Error::Fork(io::Error::from_raw_os_error(errno)))
}

/// Carries out one order from `socket`. `own` are the spawner's descriptors, which no child may keep.
pub(crate) fn take<J: Job>(
    single_threaded: &SingleThreaded,
    socket: &UnixStream,
    own: &[RawFd],
) -> io::Result<()> {
    let order: Order<J> = ipc::receive(socket).inspect_err(|_| {
        // The answer starts with our version, which tells a client of another what is wrong.
        _ = ipc::send(socket, &Answer::Err(libc::EPROTO));
    })?;
    let Order { job, cgroup, log, log_filter } = order;
    let folder = cgroup.folder.as_ref().map(Fd::file);
    let mut unwanted = [own, &[socket.as_raw_fd()]].concat();
    unwanted.extend(folder.map(AsRawFd::as_raw_fd));
    let forked = single_threaded.fork(folder.map(AsFd::as_fd), |single_threaded| {
        if let Some(log) = log {
            rustix::stdio::dup2_stderr(log.file())?;
        }
        log::to_stderr(log_filter.as_deref());
        for tasks in cgroup.tasks {
            tasks.file().write_all(b"0")?;
        }
        for fd in unwanted {
            #[expect(unsafe_code, reason = "closes the parent's descriptors")]
            // SAFETY: their owners are in the parent's frames, to which the child never returns.
            unsafe {
                rustix::io::close(fd);
            }
        }
        rustix::process::setsid()?;
        rustix::thread::set_name(job.process_name())?;
        job.run(single_threaded)
    });
    let answer: Answer =
        forked.map(drop).map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
    ipc::send(socket, &answer)
}

/// Lets go of the stdio, the folder and the environment of whoever started this spawner.
pub(crate) fn detach(single_threaded: &SingleThreaded) -> io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    rustix::process::chdir("/")?;
    rustix::thread::set_name(c"ramet-spawner")?;
    single_threaded.wipe_environment();
    single_threaded.become_spawner();
    Ok(())
}
