//! What the host and the guest agent say to each other.
//!
//! One byte channel joins them. [`mux`] divides it into flow-controlled streams and carries the
//! [`control`] messages of capture and restore. Each stream starts with a [`service`] request.

pub mod control;
pub mod disk_reads;
#[cfg(target_os = "linux")]
pub mod event_loop;
mod exec;
pub mod files;
pub mod framing;
#[cfg(target_os = "linux")]
pub mod ipc;
pub mod jobs;
pub mod link;
pub mod mux;
pub mod service;
#[cfg(target_os = "linux")]
pub mod splice;
mod text;
pub mod wire;

pub use text::printable;

/// A snapshot freezes its agent, so messages are only ever added to, at the end of their enums.
/// This number says which of them an agent knows.
pub const VERSION: u32 = 2;

/// The first version whose agent knows [`control::Control::Flush`].
pub const FLUSH_VERSION: u32 = 2;

/// The name of the virtio-console port that carries the channel.
pub const PORT_NAME: &str = "ramet.agent";
