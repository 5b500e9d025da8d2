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
mod binary;
mod boot;
mod config;
mod copy;
mod cpu;
mod error;
mod host;
mod image;
mod info;
mod local;
mod name;
mod network;
mod options;
mod process;
mod progress;
mod ramet;
mod share;
mod snapshots;
mod state;
mod template;
mod throwaway;
mod vms;

pub use config::{Config, HostKind};
pub use cpu::{CpuLimits, CpuPolicy, CpuSet};
pub use error::{Error, ErrorKind, Result};
pub use image::ImageInfo;
pub use info::{Check, RestoreInfo, SnapshotInfo, Usage, VmInfo};
pub use local::has_hardware_virtualization;
pub use name::Name;
pub use network::Port;
pub use options::{Clones, Grants, Guest, RestoreOptions, Shape};
pub use process::{Output, Process, Stdin};
pub use progress::Progress;
pub use ramet::Ramet;
pub use ramet_devices::DiskLimits;
pub use ramet_emulator::Status as EmulatorStatus;
pub use ramet_memory::{Attributes, RestoreMode, Zone};
pub use ramet_net::{Policy, Rule};
pub use ramet_protocol::service::{Event, Exec, Exit, Program, TerminalSize};
pub use ramet_vmm::machine::Stop;
pub use share::Pushed;
pub use state::State;
pub use throwaway::{Run, Session, Throwaway};

/// The parts that the `ramet` binary plays when Ramet itself starts it.
#[doc(hidden)]
pub mod roles {
    pub use ramet_emulator::supervise;

    pub use crate::host::service::serve;
    pub use crate::local::spawn::{spawn_main, spawner_main};
    pub use crate::network::ports::serve_ports;
    pub use crate::network::relay::serve_relay;
    pub use crate::network::stack::serve_network;
}
