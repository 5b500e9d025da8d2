//! One cgroup for each VM, under one parent for each home folder, on cgroup v2 or v1.

mod cgroup;
mod cpu_set;
mod error;
mod files;
mod hierarchy;
mod limits;
mod logout;
mod membership;
#[cfg(test)]
mod tests;

pub use cgroup::{Cgroup, Entry, VmSize};
pub use cpu_set::CpuSet;
pub use error::{Error, Result};
pub use hierarchy::Hierarchy;
pub use limits::{CpuLimits, CpuPolicy};
pub use logout::what_ends_vms;
