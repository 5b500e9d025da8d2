//! Why a cgroup cannot be had, or a limit cannot be applied.

use std::io;
use std::path::PathBuf;

use ramet_core::{ErrorKind, Setting};

use crate::cpu_set::CpuSet;

pub type Result<T> = std::result::Result<T, Error>;

const NO_CPUSET: &str =
    "needs the cpuset controller, which this user lacks; add cpuset to Delegate= of user@.service";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    File { action: String, path: PathBuf, source: io::Error },
    #[error(
        "{} is not a cgroup v2 folder that this user can write, with the cpu controller",
        .0.display()
    )]
    NotDelegated(PathBuf),
    #[error(
        "this user has no cgroup with the cpu controller; on a systemd host, set Delegate=cpu \
         cpuset memory pids for user@.service and log in again (for a job with no login, run \
         `loginctl enable-linger`), or else set RAMET_CGROUP to a delegated folder"
    )]
    NoCgroup,
    #[error(
        "this container may not make cgroups, so only its own limits hold, for all VMs together; \
         to limit each VM, make it privileged"
    )]
    ReadOnlyInContainer,
    #[error("placing VMs {NO_CPUSET}")]
    PlacementNeedsCpuset,
    #[error("cpu_fence {NO_CPUSET}")]
    FenceNeedsCpuset,
    #[error("{cpus} is outside the fence, {fence}")]
    OutsideFence { cpus: CpuSet, fence: CpuSet },
    #[error("cpu_fence {fence} is outside this host's CPUs, {available}")]
    FenceOutsideHost { fence: CpuSet, available: CpuSet },
    #[error(
        "cpu_fence cannot shrink to {fence} while a VM is placed on {placed}; stop that VM first"
    )]
    FenceCutsPlacement { fence: CpuSet, placed: CpuSet },
}

impl From<Error> for ramet_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::OutsideFence { .. } => Self::bad_setting(Setting::CpuSet, error),
            Error::PlacementNeedsCpuset => Self::bad_setting(Setting::CpuSet, NO_CPUSET),
            Error::File { .. }
            | Error::NotDelegated(_)
            | Error::NoCgroup
            | Error::ReadOnlyInContainer => Self::from_source(ErrorKind::Failed, error),
            _ => Self::from_source(ErrorKind::Invalid, error),
        }
    }
}
