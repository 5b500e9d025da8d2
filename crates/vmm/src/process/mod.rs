//! The process that runs one VM: its main thread serves the manager and moves bytes for devices.

mod bpf;
mod build;
mod channel;
mod confine;
mod console;
mod requests;
mod seccomp;
mod status;
mod turn;

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Instant;

use ramet_hypervisor::kvm::KvmVm;
use ramet_memory::{History, WorkingSet};
use ramet_protocol::poll::Interest;
use ramet_snapshot::Sections;

use self::channel::Channel;
pub use self::confine::{check_confinement, confine_network, measures};
use self::console::Console;
use self::seccomp::Role;
use crate::api::{Answer, Built, CaptureId, Launch, link};
use crate::machine::{Machine, Stop};
use crate::{Error, Result};

struct Vmm {
    machine: Machine<KvmVm>,
    history: History,
    /// Kept until `review_at`, the first rewind or the VM's end.
    working_set: Option<WorkingSet>,
    review_at: Instant,
    /// Rung by devices.
    bell: Arc<OwnedFd>,
    console: Console,
    /// A bare VM has none.
    channel: Option<Channel>,
    network: Option<(OwnedFd, Interest)>,
    /// The other end of the link, until the network process has it.
    spare_link: Option<crate::api::Fd>,
    /// What the VM was restored from.
    origin: Option<Origin>,
    /// What the pages that may have changed are relative to, and the capture that may replace it.
    parent: Option<CaptureId>,
    last_capture: Option<CaptureId>,
    /// The manager wants the guest stopped.
    paused: bool,
    /// The vCPUs are let run.
    running: bool,
    lifeline: Option<Arc<UnixStream>>,
    listener: Option<UnixListener>,
    clients: Vec<Arc<UnixStream>>,
}

struct Origin {
    id: CaptureId,
    state: Sections,
    /// RAM that the guest in the snapshot has not seen.
    added_memory: Vec<std::ops::Range<u64>>,
}

/// Runs the VM that arrives on `lifeline`, and ends the process with it.
pub fn main(lifeline: UnixStream) -> ! {
    let mut vmm = match link::receive::<Launch>(&lifeline).map_err(Error::Io).and_then(build::build)
    {
        Ok((vmm, built)) => {
            // If the manager has gone, the first turn finds out.
            _ = link::send(&lifeline, &Answer::Ok(built));
            vmm
        }
        Err(error) => {
            let error = status::explain(error);
            _ = link::send(&lifeline, &Answer::<Built>::Err(error.to_string()));
            status::exit(&error);
        }
    };
    // This overlaps with the manager's arming, and no request is read before it.
    if let Err(error) = seccomp::filter_thread(Role::Main { status: status::descriptor() }) {
        status::exit(&error.into());
    }
    vmm.lifeline = Some(Arc::new(lifeline));
    let error = std::iter::repeat_with(|| vmm.serve()).find_map(Result::err);
    vmm.wind_down();
    status::exit(&status::explain(error.expect("the iterator is endless")))
}

fn stopped(why: impl ToString) -> Error {
    Error::Stopped(Stop::Failed(why.to_string()))
}
