//! One machine's VMs: their records, their life, and recovery after a crash.
//!
//! [`Host`] is all that can be asked of a machine, and [`Node`] does it on this one. Each VM has a
//! folder with a lock. A command holds the lock from before a change until the VM's record is final,
//! so a free lock on an unfinished record proves that its owner died.

mod boot;
mod build;
mod capture;
mod clone;
mod doctor;
mod gc;
mod group;
mod guest_command;
mod helpers;
mod host;
mod info;
mod kvm;
mod launch;
mod lifecycle;
mod locked;
mod node;
mod notices;
mod options;
mod preload;
mod record;
mod record_file;
mod record_format;
mod restore;
mod restore_plan;
mod rewind;
mod rewind_cache;
mod runtime;
mod state;
mod survey;
#[cfg(test)]
mod tests;
mod vm;
mod vmm;

pub use helpers::{connect_helper, dial_agent};
pub use host::Host;
pub use info::{Check, Ending, RestoreInfo, SnapshotInfo, Usage, VmInfo, timestamp};
pub use kvm::{KvmFacts, check_linux_guests, has_hardware_virtualization};
pub use node::{Node, Settings};
pub use options::{
    Artifact, CloneSource, Clones, Endpoint, FirstRequest, Grants, NewVm, Operation, Product,
    Removal, RestoreOptions, Started, Teardown,
};
pub use runtime::{Cleanup, HelperKind, HelperLinks, HelperPlan, Runtime, VmmStart, packet_pair};
pub use state::State;
