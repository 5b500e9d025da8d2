//! The parts of an error that each interface words for itself. The command line turns them into
//! flags and commands, which mean nothing to a Rust program or to a client of the server.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An option that a caller can get wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Display` describes each")]
pub enum Setting {
    Cpus,
    Memory,
    MaxMemory,
    Disk,
    CpuWeight,
    CpuPeriod,
    CpuQuota,
    CpuBurst,
    CpuSet,
    Prefault,
    Strict,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cpus => "the number of vCPUs",
            Self::Memory => "the memory size",
            Self::MaxMemory => "the maximum memory size",
            Self::Disk => "the disk size",
            Self::CpuWeight => "the CPU weight",
            Self::CpuPeriod => "the CPU period in microseconds",
            Self::CpuQuota => "the CPU quota in microseconds",
            Self::CpuBurst => "the CPU burst in microseconds",
            Self::CpuSet => "the CPU set",
            Self::Prefault => "prefaulting",
            Self::Strict => "a strict restore",
        })
    }
}

/// What a caller can do about an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Advice {
    /// See which VMs there are.
    ListVms,
    /// See which snapshots there are.
    ListSnapshots,
    /// See which images there are.
    ListImages,
    /// Resume the VM with this name.
    Resume(String),
    /// Start the VM with this name.
    Start(String),
    /// Stop the VM first, or remove it by force.
    StopOrForce,
    /// Remove the VM with this name by force.
    RemoveByForce(String),
    /// Choose another name, or remove the VM with this name.
    RenameOrRemove(String),
    /// Choose another name, or ask for the snapshot to be replaced.
    RenameOrReplace,
    /// Use the VM's console.
    UseConsole,
    /// Grant no network and no ports.
    GrantNoNetwork,
    /// Use the emulated host.
    UseEmulatedHost,
    /// Restore in the mode `copy`.
    UseCopyMode,
    /// Pull it as an image.
    PullAsImage,
    /// Import a guest kernel from a file.
    ImportKernel,
    /// See which guest kernels there are.
    ListKernels,
}
