//! One VM.
//!
//! [`machine`] is the board and its vCPUs, on any hypervisor. [`process`] is the Linux process that
//! runs one machine from the descriptors it is handed, and [`api`] is how the manager talks to it.

#[cfg(target_os = "linux")]
pub mod api;
mod error;
pub mod machine;
#[cfg(target_os = "linux")]
pub mod process;
mod stop;
pub mod stopwatch;

pub use error::{Error, Result};
