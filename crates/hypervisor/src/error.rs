//! Why a hypervisor could not do what was asked of it.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the hypervisor cannot {action}: {error}")]
    Call { action: &'static str, error: std::io::Error },
    #[error(
        "this KVM cannot restore a guest's clock; it needs Linux 5.16 or later (on Ubuntu 22.04, \
         install linux-generic-hwe-22.04 and reboot)"
    )]
    TooOld,
    #[error(
        "the Windows Hypervisor Platform is not running; in PowerShell as administrator, run \
         `Enable-WindowsOptionalFeature -Online -FeatureName HypervisorPlatform` and restart. If it \
         is on already, turn on virtualization in the firmware, or nested virtualization for a VM"
    )]
    WhpOff,
    #[error("this version of Windows is too old; Ramet needs Windows 11 or Windows Server 2022")]
    WindowsTooOld,
    #[error("the saved CPU state cannot be restored: {0}")]
    State(String),
    #[error(
        "the saved CPU state has {0}, which Ramet never gives a guest; it has been edited or \
         damaged, so make the snapshot again"
    )]
    NotOffered(String),
    #[error("the hypervisor cannot go on running the guest: {0}")]
    Guest(String),
    #[error("the guest's memory cannot be registered: {0}")]
    Registration(String),
    #[error("the guest wrote to read-only memory at {0:#x}")]
    ReadOnly(u64),
    /// The text of the error that ended the VM earlier, or on another vCPU.
    #[error("{0}")]
    Ended(String),
}

impl From<ramet_snapshot::Error> for Error {
    fn from(error: ramet_snapshot::Error) -> Self {
        Self::State(error.to_string())
    }
}
