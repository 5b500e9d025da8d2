//! The process that runs one VM: its main thread serves the manager and moves bytes for devices.

mod allow_list;
mod build;
mod channel;
mod confine;
mod console;
mod control;
mod disk_reads;
mod disk_wait;
mod mapped;
mod refused_calls;
mod seccomp;
mod status;
mod vm;

pub use self::confine::{check_confinement, confine_network, measures};
pub use self::control::main;
