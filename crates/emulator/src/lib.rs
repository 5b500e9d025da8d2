//! The emulated host: one QEMU machine whose CPU has hardware virtualization, with Ramet inside.
//!
//! An [`Emulator`] starts the host on first use and opens streams to its agent. A detached
//! supervisor process owns QEMU and ends it when it is idle. An emulator is no security boundary.

mod channel;
mod client;
mod config;
mod error;
mod first_release;
mod folder;
mod handshake;
mod launch;
mod machine;
mod monitor;
mod plan;
mod process;
mod root;
mod supervisor;
mod timeouts;
mod tsc;
mod version;

pub use channel::{Channel, Run};
pub use client::Emulator;
pub use config::{Config, DEFAULT_CPUS, DEFAULT_MEMORY};
pub use error::{Error, HostFailure, Result};
pub use handshake::Status;
pub use machine::{Machine, Spec};
pub use supervisor::supervise;
pub use version::{Version, VersionMismatch};
