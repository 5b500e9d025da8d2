//! What a node needs of the machine around it: KVM, and a way to start processes.
//!
//! A VM's *helpers* are the processes of its network and of its published ports. They run on the
//! user's machine even when the VM is in the emulated host, so a node never starts them itself.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_cgroup::{Cgroup, Entry};
use ramet_core::{Name, Result};
use ramet_net::{Policy, Port};
use ramet_protocol::ipc::Fd;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::kvm::{KvmFacts, open_kvm};
use crate::vmm::VmmProcess;

/// Room for a TCP window of packets.
const LINK_BUFFER: usize = 1 << 20;

pub trait Runtime: std::fmt::Debug + Send + Sync {
    /// Starts a VMM inside a cgroup, with `log` as its stderr.
    fn start_vmm(&self, cgroup: Entry, log: File) -> Result<VmmStart>;

    /// Starts a helper of `vm`, inside `cgroup` if it can, and returns the ports that it bound.
    /// `connect` joins it to the VM.
    fn start_helper(
        &self,
        vm: &Name,
        plan: HelperPlan,
        cgroup: Option<File>,
        connect: &dyn Fn() -> Result<HelperLinks>,
    ) -> Result<Vec<Port>>;

    /// Has another process run `cleanup`.
    fn start_cleanup(&self, cleanup: Cleanup) -> Result<()>;

    fn open_kvm(&self) -> Result<File> {
        open_kvm()
    }

    fn query_kvm(&self) -> Result<KvmFacts> {
        KvmFacts::query()
    }
}

pub enum VmmStart {
    /// With its lifeline.
    Started(UnixStream),
    /// This process may not start another in that cgroup, for this reason.
    CgroupOutOfReach(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HelperKind {
    Network,
    Ports,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum HelperPlan {
    Network(Policy),
    Ports {
        requested: Vec<Port>,
        /// Where they were bound last. A port that may be any is the same again if that is free.
        previous: Vec<Port>,
        /// How long to wait for a port that is in use. A VM that has just ended may still have it.
        bind_timeout: Duration,
    },
}

impl HelperPlan {
    pub fn kind(&self) -> HelperKind {
        match self {
            Self::Network(_) => HelperKind::Network,
            Self::Ports { .. } => HelperKind::Ports,
        }
    }
}

/// What joins a helper to its VM.
#[derive(Debug, Serialize, Deserialize)]
pub struct HelperLinks {
    /// The network's end of the packet socket. The ports' helper has none.
    pub packets: Option<Fd>,
    /// Where denials go, among the guest's console output.
    pub console_log: Fd,
    /// The helper's own log.
    pub log: Fd,
    /// Becomes readable when the VMM ends.
    pub vmm_ended: Fd,
    /// The helper counts as running for as long as some process holds this.
    pub lease: Fd,
}

/// What is left to do for a throwaway VM once its folder is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cleanup {
    pub(crate) vmm: Option<VmmProcess>,
    pub(crate) cgroup: Option<Cgroup>,
}

impl Cleanup {
    /// The VMM has been told to end, or soon will be.
    pub fn run(&self) -> Result<()> {
        if let Some(vmm) = &self.vmm {
            vmm.wait_or_kill();
        }
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove()?;
        }
        Ok(())
    }
}

/// The two ends of a packet socket: the VMM's, and the network's.
pub fn packet_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (vmm, network) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    sockopt::set_socket_send_buffer_size(&vmm, LINK_BUFFER)?;
    Ok((vmm, network))
}
