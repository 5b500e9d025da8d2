//! Boots, snapshots and clones a bare guest in this process, on KVM or on Windows.
//!
//! A bare guest is any kernel with a PVH entry point, and its only device is the serial port COM1.
//! Unlike a VM of `ramet-manager`, it has no process of its own, so it is neither confined nor
//! limited. `examples/bare_guest.rs` shows the whole API.
#![warn(missing_docs)]

mod snapshot;
mod vm;

pub use ramet_core::{Error, Result};
pub use ramet_hypervisor::whp;
pub use ramet_memory::Layout;
pub use ramet_vmm::machine::Boot;
pub use snapshot::Snapshot;
pub use vm::BareVm;

/// This host's own hypervisor.
#[cfg(windows)]
pub fn system_hypervisor() -> Result<whp::Whp> {
    whp::Whp::system().map_err(|error| Error::from_source(ramet_core::ErrorKind::Failed, error))
}

/// This host's own hypervisor.
#[cfg(target_os = "linux")]
pub fn system_hypervisor() -> Result<ramet_hypervisor::kvm::Kvm> {
    use ramet_core::Context;
    use ramet_hypervisor::kvm::Kvm;

    let device = std::fs::File::options().read(true).write(true).open("/dev/kvm");
    Ok(Kvm::new(device.cannot("open /dev/kvm")?.into(), Kvm::host_has_two_level_paging()))
}
