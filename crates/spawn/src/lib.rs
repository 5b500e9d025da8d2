//! The one way in which Ramet starts its VMMs and helpers.
//!
//! A fork with no `exec` is quick, but is sound only in a process with one thread, and carries over
//! all that the process has in memory. So one small process, the *spawner*, does all the forking.
//! The `ramet` command forks it before anything else, and any other program runs `ramet` to get one.

pub mod binary;
mod delegated;
mod error;
mod fork;
pub mod log;
mod order;
mod spawner;
mod supervisor;

pub use delegated::serve_delegated;
pub use error::Error;
pub use fork::SingleThreaded;
pub use order::{CgroupEntry, Job, Order};
pub use spawner::{ForkedSpawner, Spawner, serve_stdin};
pub use supervisor::{Workers, supervise};

/// The argument with which the `ramet` binary must call [`serve_stdin`].
pub const SPAWNER_ROLE: &str = spawner::ROLE;
/// The argument with which the `ramet` binary must call [`serve_delegated`].
pub const DELEGATED_SPAWNER_ROLE: &str = delegated::ROLE;
