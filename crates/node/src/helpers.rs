//! Starts a VM's helpers, and finds out which of them are missing.
//!
//! A helper holds a lock, its *lease*, on a file in the VM's folder. A free lease proves that it has
//! died, and recovery then starts it again.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use ramet_core::{Context, Name, Result};
use ramet_protocol::ipc::{self, Fd};
use ramet_vmm::api::Request;
use rustix::fs::OFlags;

use crate::runtime::{HelperKind, HelperLinks, HelperPlan, Runtime, packet_pair};
use crate::state::Action;
use crate::vm::{CONSOLE_LOG, NETWORK_LOG, PORTS_LOG, Vm};
use crate::vmm::REQUEST_TIMEOUT;

/// How long a launch waits for a port that another VM, which has just ended, may still have.
pub const BIND_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the helper of this VM's last VMM has to let go of its ports.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// The helpers that the VM's grants call for.
pub fn granted(vm: &Vm) -> Vec<HelperKind> {
    let grants = &vm.record.grants;
    let network = grants.network.is_some().then_some(HelperKind::Network);
    let ports = (!grants.ports.is_empty()).then_some(HelperKind::Ports);
    network.into_iter().chain(ports).collect()
}

/// Those that a live VM was granted, and does not have.
pub fn missing(vm: &Vm) -> Vec<HelperKind> {
    // The helpers of another version's VMM hold no lease, and ours could not join it.
    if !vm.record.state.is_live() || vm.record.vmm_version != ipc::VERSION {
        return Vec::new();
    }
    let is_running = |kind: &HelperKind| {
        vm.folder.read_only(lease_file(*kind)).is_ok_and(|lease| lease.try_lock_shared().is_err())
    };
    granted(vm).into_iter().filter(|kind| !is_running(kind)).collect()
}

/// Starts each of `kinds`, even if one fails, and notes the bound ports in the record.
pub fn start(
    runtime: &dyn Runtime,
    vm: &mut Vm,
    kinds: &[HelperKind],
    bind_timeout: Duration,
) -> Result<()> {
    let mut outcome = Ok(());
    for &kind in kinds {
        let grants = &vm.record.grants;
        let plan = match kind {
            HelperKind::Network => {
                HelperPlan::Network(grants.network.clone().expect("it was granted"))
            }
            HelperKind::Ports => HelperPlan::Ports {
                requested: grants.ports.clone(),
                previous: std::mem::take(&mut vm.record.ports),
                bind_timeout,
            },
        };
        tracing::debug!(vm = %vm.name, ?kind, "starting a helper");
        let cgroup = vm.record.cgroup.as_ref().ok();
        let cgroup = cgroup.and_then(|cgroup| cgroup.hierarchy.open_helpers().ok()?);
        match runtime.start_helper(&vm.name, plan, cgroup, &|| connect(vm, kind)) {
            Ok(ports) => vm.record.ports.extend(ports),
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    outcome
}

/// Joins a helper that runs on another machine to a VM on this one, whose lock its caller holds.
pub fn connect_helper(home: &Path, vm: &Name, kind: HelperKind) -> Result<HelperLinks> {
    connect(&Vm::peek(home, vm)?, kind)
}

/// Opens a stream to a VM's agent, for a helper. It puts nothing right, so it starts no process.
pub fn dial_agent(home: &Path, vm: &Name) -> Result<UnixStream> {
    let vm = Vm::peek(home, vm)?;
    vm.permit(Action::Connect)?;
    vm.vmm().dial(&Request::Agent)
}

/// Gives a new helper what joins it to the VM.
fn connect(vm: &Vm, kind: HelperKind) -> Result<HelperLinks> {
    let lease = take_lease(vm, kind).cannot("take a helper's lease")?;
    let (log, packets) = match kind {
        HelperKind::Network => {
            let (vmm_end, network_end) = packet_pair().cannot("make the network's link")?;
            vm.vmm().ask::<()>(&Request::AttachLink(Fd::new(vmm_end)), REQUEST_TIMEOUT)?;
            (NETWORK_LOG, Some(Fd::new(network_end)))
        }
        HelperKind::Ports => (PORTS_LOG, None),
    };
    let console_log = vm.folder.writable(CONSOLE_LOG, OFlags::APPEND);
    Ok(HelperLinks {
        packets,
        console_log: Fd::new(console_log.cannot("open the VM's log")?),
        log: Fd::new(vm.open_process_log(log)?),
        vmm_ended: Fd::new(vm.vmm().connect()?),
        lease: Fd::new(lease),
    })
}

fn take_lease(vm: &Vm, kind: HelperKind) -> std::io::Result<File> {
    let name = lease_file(kind);
    if let (HelperKind::Ports, Ok(old)) = (kind, vm.folder.read_only(name)) {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while old.try_lock_shared().is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    // The last VMM's helper may still be delivering its bytes, and keeps the old file.
    vm.folder.remove_file(name)?;
    let lease = vm.folder.writable(name, OFlags::empty())?;
    lease.lock()?;
    Ok(lease)
}

fn lease_file(kind: HelperKind) -> &'static str {
    match kind {
        HelperKind::Network => "network.lease",
        HelperKind::Ports => "ports.lease",
    }
}
