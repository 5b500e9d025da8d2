//! Warm a Linux microVM once, snapshot it, and start copy-on-write clones of it in milliseconds.
//!
//! This is the API behind the `ramet` command. It starts VMMs from that binary, which it looks for
//! in `PATH` or `RAMET_BINARY`.
//!
//! ```no_run
#![doc = include_str!("../../../examples/first_clone.rs")]
//! ```
#![warn(missing_docs)]

mod agent;
mod config;
mod copy;
mod doctor;
mod emulated;
mod emulator_link;
mod environment;
mod host_facts;
mod image;
mod job;
mod kernel;
mod process;
mod progress;
mod ramet;
mod runtime;
mod shape;
mod share;
mod stock_kernel;
mod template;
mod throwaway;

pub use config::{Config, HostKind};
pub use image::ImageInfo;
pub use process::{Output, Process, Stdin};
pub use progress::Progress;
pub use ramet::Ramet;
pub use ramet_cgroup::{CpuLimits, CpuPolicy, CpuSet};
pub use ramet_core::{Advice, Error, ErrorKind, Name, Result, Setting};
pub use ramet_devices::DiskLimits;
pub use ramet_emulator::Status as EmulatorStatus;
pub use ramet_hypervisor::CpuModel;
pub use ramet_memory::{Attributes, RestoreMode, Zone};
pub use ramet_net::{Policy, Port, Rule};
pub use ramet_node::{
    Check, Clones, Ending, Grants, RestoreInfo, RestoreOptions, SnapshotInfo, State, Usage, VmInfo,
    has_hardware_virtualization,
};
pub use ramet_protocol::service::{Event, Exec, Exit, Program, TerminalSize};
pub use ramet_vmm::machine::Stop;
pub use shape::{Guest, Shape};
pub use share::Pushed;
pub use stock_kernel::KernelInfo;
pub use throwaway::{Run, Session, Throwaway};

/// What the `ramet` binary needs to play the parts in which Ramet itself starts it.
#[doc(hidden)]
pub mod roles {
    pub use ramet_emulator::supervise;

    pub use crate::emulated::service::serve;
    pub use crate::job::Job;
}
