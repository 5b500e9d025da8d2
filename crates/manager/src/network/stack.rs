//! The process that runs a VM's user-mode network.

use std::fs::File;
use std::io;

use ramet_net::Policy;
use ramet_vmm::api::Fd;
use serde::{Deserialize, Serialize};

use super::helper;
use crate::error::{Context, found};
use crate::host::{Host, tunnel};
use crate::{Name, Ramet, Result};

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
    pub(super) fn start_stack(&self, vm: &Name, policy: &Policy) -> Result<()> {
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
        let resolvers = ramet_net::parse_resolvers(&resolvers.unwrap_or_default());
        let config = ramet_net::Config { policy: policy.clone(), resolvers };
        helper::start(self.config(), "__network", &(config, attachment)).cannot("start the network")
    }
}

/// `ramet __network`.
pub fn serve_network() -> io::Result<()> {
    match helper::orders()? {
        (config, Attachment::Direct { link, log }) => {
            ramet_net::run(link.take(), config, log.take::<File>())
        }
        (config, Attachment::Tunnel(stream)) => {
            let (link, log) = tunnel::outer_end(stream.take())?;
            ramet_net::run(link, config, log)
        }
    }
}
