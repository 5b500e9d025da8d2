//! The host's part in a VM's network: its link, and the record of its ports.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use ramet_vmm::api::{Fd, Request};
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::Local;
use super::vm::{LOG, PATIENCE, Seen};
use crate::error::Context;
use crate::{Error, ErrorKind, Name, Policy, Port, Result, State};

/// Room for a TCP window of packets.
const LINK_BUFFER: usize = 1 << 20;

/// The two ends of a link.
pub fn packet_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (near, far) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    sockopt::set_socket_send_buffer_size(&near, LINK_BUFFER)?;
    Ok((near, far))
}

impl Local {
    /// The far end of a VM's link, which only the first caller gets, and its log.
    pub fn take_link(&self, name: &Name) -> Result<Option<(OwnedFd, File)>> {
        let vm = Seen::look(&self.config.home, name)?;
        let log = vm.folder.writable(LOG, OFlags::APPEND).cannot("open the VM's log")?;
        let (near, far) = packet_pair().cannot("make the network's link")?;
        vm.vmm().ask::<()>(&Request::AttachLink(Fd::new(near)), PATIENCE)?;
        Ok(Some((far, log)))
    }

    pub fn set_network(&self, name: Name, policy: Option<Policy>) -> Result<()> {
        let grants = Seen::look(&self.config.home, &name)?.record.grants;
        self.set_grants(name, crate::Grants { network: policy, ..grants })
    }

    pub fn set_grants(&self, name: Name, grants: crate::Grants) -> Result<()> {
        let mut vm = self.lock(&name)?;
        let state = vm.record.state;
        if !matches!(state, State::Hibernated | State::Stopped) {
            let why = format_args!("VM {name} is {state}; hibernate it to change its network");
            return Err(Error::new(ErrorKind::WrongState, why));
        }
        vm.record.grants = grants;
        self.regrant(&mut vm.record, Default::default())?;
        vm.enter(state)?;
        vm.sync_if_lasting([])
    }

    pub fn record_ports(&self, name: Name, ports: Vec<Port>) -> Result<()> {
        let mut vm = self.lock(&name)?;
        vm.record.ports = ports;
        vm.enter(vm.record.state)
    }
}
