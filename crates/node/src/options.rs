//! What a caller chooses when it asks something of a host.

use std::os::unix::net::UnixStream;

use ramet_cgroup::CpuLimits;
use ramet_core::{Advice, Error, Name, Result, Setting};
use ramet_devices::DiskLimits;
use ramet_memory::RestoreMode;
use ramet_net::{Policy, Port};
use ramet_store::{BootFiles, Spec};
use serde::{Deserialize, Serialize};

use crate::info::VmInfo;

const MAX_CLONES: usize = 4096;

/// What the host grants a VM. It never comes from a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grants {
    /// Its share of the host's CPUs.
    pub cpu: CpuLimits,
    /// What it may reach. The default is no network.
    pub network: Option<Policy>,
    /// Ports that lead into it, with a network or without.
    pub ports: Vec<Port>,
    /// How much of the host's disk it may fill.
    pub disk: DiskLimits,
}

impl Grants {
    /// These grants, and for what they leave out those of `kept`.
    pub(crate) fn or(self, kept: Self) -> Self {
        Self {
            cpu: self.cpu.or(kept.cpu),
            network: self.network.or(kept.network),
            ports: if self.ports.is_empty() { kept.ports } else { self.ports },
            disk: DiskLimits {
                max_written_bytes: self.disk.max_written_bytes.or(kept.disk.max_written_bytes),
                reserve_bytes: self.disk.reserve_bytes.or(kept.disk.reserve_bytes),
            },
        }
    }
}

/// How a snapshot becomes a running VM.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestoreOptions {
    /// How memory is loaded.
    pub mode: RestoreMode,
    /// Fails where `mode` would fall back to another.
    pub strict: bool,
    /// With [`RestoreMode::Copy`], allocates all of RAM before the guest runs.
    pub prefault: bool,
    /// Grows RAM to this many bytes, within what the VM booted with room for.
    pub memory: Option<u64>,
    /// What the host grants it.
    pub grants: Grants,
}

impl RestoreOptions {
    #[doc(hidden)]
    pub fn check_mode(&self) -> Result<()> {
        if self.prefault && self.mode != RestoreMode::Copy {
            return Err(Error::bad_setting(Setting::Prefault, "needs memory that is copied")
                .advise(Advice::UseCopyMode));
        }
        Ok(())
    }
}

/// The clones to make.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Clones {
    /// One, with this name.
    Named(Name),
    /// This many, with names made up for them.
    Count(u32),
    /// One for each of these names.
    Each(Vec<Name>),
}

impl Clones {
    pub(crate) fn names(self, stem: &Name) -> Result<Vec<Name>> {
        let count = match &self {
            Self::Named(_) => 1,
            Self::Count(count) => *count as usize,
            Self::Each(names) => names.len(),
        };
        if !(1..=MAX_CLONES).contains(&count) {
            return Err(Error::invalid(format_args!(
                "the number of clones must be from 1 to {MAX_CLONES}, not {count}"
            )));
        }
        Ok(match self {
            Self::Named(name) => vec![name],
            Self::Count(_) => (0..count).map(|_| Name::generate(stem.as_str())).collect(),
            Self::Each(names) => names,
        })
    }
}

/// What clones are made from.
#[derive(Debug, Serialize, Deserialize)]
pub enum CloneSource {
    Snapshot(Name),
    /// A running VM, which makes it a fork.
    Vm(Name),
}

/// A VM to boot.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewVm {
    pub name: Name,
    pub spec: Spec,
    /// The image disk of a Linux VM.
    pub disk: Option<Name>,
    pub grants: Grants,
}

/// A change to a VM that exists, made under its lock.
#[derive(Debug, Serialize, Deserialize)]
pub enum Operation {
    Pause,
    Resume,
    Hibernate,
    /// `stock` takes the place of the boot files of a VM that booted the stock kernel.
    Start {
        stock: Option<BootFiles>,
        grants: Grants,
    },
    Restore {
        snapshot: Name,
        options: RestoreOptions,
    },
    SetGrants(Grants),
    SetNetwork(Option<Policy>),
    Flush,
}

/// Whether a VM that is running, paused or damaged is removed too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Removal {
    IfIdle,
    Forced,
}

/// Whether to wait while the kernel tears a VM down, which takes milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Teardown {
    Wait,
    Background,
}

/// What a connection to a VM leads to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Endpoint {
    Agent,
    Console,
}

/// What a throwaway clone finds on its first stream to the agent.
#[derive(Debug, Serialize, Deserialize)]
pub struct FirstRequest {
    pub bytes: Vec<u8>,
    /// Whether the caller will write more.
    pub more: bool,
}

/// A throwaway clone that is running.
#[derive(Debug)]
pub struct Started {
    pub info: VmInfo,
    /// To its agent, or to COM1 of a bare VM.
    pub first_stream: UnixStream,
    /// The VM ends when this closes.
    pub lifeline: UnixStream,
}

/// What a host keeps for itself, and can get or build again.
#[derive(Debug, Serialize, Deserialize)]
pub enum Artifact {
    BootFile(Name),
    Product(Product),
}

/// What a build makes of its VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Product {
    /// Its disk, once it has shut down.
    Disk(Name),
    /// A snapshot of it as it runs.
    Template(Name),
}
