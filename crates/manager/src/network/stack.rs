//! The process that runs a VM's user-mode network.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use ramet_net::Policy;
use ramet_protocol::poll::{Interest, Poll};
use ramet_vmm::api::{Fd, link};
use ramet_vmm::process::confine_network;
use serde::{Deserialize, Serialize};

use super::helper;
use crate::error::{Context, found};
use crate::host::{Host, tunnel};
use crate::local::{child, spawn};
use crate::{Ramet, Result, VmInfo};

#[derive(Serialize, Deserialize)]
enum Attachment {
    Direct {
        link: Fd,
        log: Fd,
    },
    /// A stream into the emulated host, which stands for both.
    Tunnel(Fd),
}

impl Ramet {
    /// Does nothing if the VM's link has been taken already.
    pub(super) fn start_stack(&self, info: &VmInfo, policy: &Policy) -> Result<()> {
        let vm = &info.name;
        let attachment = match self.host() {
            Host::Native(local) => local
                .take_link(vm)?
                .map(|(link, log)| Attachment::Direct { link: Fd::new(link), log: Fd::new(log) }),
            Host::Emulated(remote) => {
                remote.tunnel(vm)?.map(|stream| Attachment::Tunnel(Fd::new(stream)))
            }
        };
        let Some(attachment) = attachment else { return Ok(()) };
        let resolvers =
            found(std::fs::read_to_string("/etc/resolv.conf")).cannot("read /etc/resolv.conf")?;
        let of_host = || ramet_net::parse_resolvers(&resolvers.unwrap_or_default());
        let resolvers = self.config().dns.map_or_else(of_host, |server| vec![server]);
        let follows_vmm = matches!(attachment, Attachment::Direct { .. }) && info.restore.is_some();
        let orders = (ramet_net::Config { policy: policy.clone(), resolvers }, attachment);
        let start = || {
            if !(follows_vmm && spawn::may_fork(self.config())) {
                return helper::start(self.config(), "__network", &orders).map(drop);
            }
            let (ours, theirs) = UnixStream::pair()?;
            #[expect(unsafe_code, reason = "forks the network's process")]
            // SAFETY: `Config::allow_fork` is the promise, as it was for the VMM a moment ago.
            unsafe { child::network(theirs, serve_network) }?;
            link::send(&ours, &orders)
        };
        start().cannot("start the network")
    }
}

/// `ramet __network`.
pub fn serve_network() -> io::Result<()> {
    let (config, attachment) = helper::orders()?;
    // Setting up would compete with the guest's start, and many guests never send a packet.
    let (Attachment::Direct { link: packets, .. } | Attachment::Tunnel(packets)) = &attachment;
    let mut poll = Poll::default();
    poll.watch(packets.file(), Interest::IN);
    if poll.wait()?.hung_up(packets.file()) && rustix::io::ioctl_fionread(packets.file())? == 0 {
        return Ok(());
    }
    let (link, log) = confine_network(|| -> io::Result<(_, Box<dyn Write>)> {
        match attachment {
            Attachment::Direct { link, log } => Ok((link.take(), Box::new(log.take::<File>()))),
            Attachment::Tunnel(stream) => {
                let (link, log) = tunnel::outer_end(stream.take())?;
                Ok((link, Box::new(log)))
            }
        }
    })?;
    ramet_net::run(link, config, log)
}
