//! `ramet serve`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use ramet_manager::{Config, HostKind, Ramet};
use ramet_server::{Listed, Server, Settings};

use crate::flags::{self, GrantFlags};
use crate::output;

#[derive(clap::Args)]
pub struct Serve {
    /// Port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:49982")]
    listen: SocketAddr,
    /// Let clients start this snapshot or image. One named `base` is their default
    #[arg(long, value_name = "[NAME=]SNAPSHOT|IMAGE")]
    template: Vec<Listed>,
    /// Name a sandbox's ports PORT-ID.DOMAIN [default: localhost and the port listened on]
    #[arg(long)]
    domain: Option<String>,
    /// Do not print the variables to export, which hold the API key
    #[arg(short, long)]
    quiet: bool,
    /// Sandboxes at once, paused ones included
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_sandboxes: usize,
    /// Snapshots that clients may keep
    #[arg(long, value_name = "N", default_value_t = 100)]
    max_snapshots: usize,
    /// The RAM of all running sandboxes together [default: the host's]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    max_total_memory: Option<u64>,
    /// What one request may write into a sandbox
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = flags::size)]
    max_upload: u64,
    /// Connections at once. Each command that a client follows holds one
    #[arg(long, value_name = "N", default_value_t = 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,
    /// Close a connection that is idle, or stuck in a request or an answer, for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = flags::duration)]
    client_timeout: Duration,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Serve {
    pub fn run(self, config: Config) -> Result<()> {
        let host_memory = if config.host == HostKind::Emulated {
            output::note("the emulated host is no security boundary: run only code that you trust");
            config.emulated_memory_mib << 20
        } else {
            let system = rustix::system::sysinfo();
            system.totalram * u64::from(system.mem_unit)
        };
        let settings = Settings {
            listen: self.listen,
            domain: self.domain,
            templates: self.template,
            grants: self.grants.into(),
            max_sandboxes: self.max_sandboxes,
            max_snapshots: self.max_snapshots,
            max_memory: self.max_total_memory.unwrap_or(host_memory),
            max_upload: self.max_upload,
            max_connections: self.max_connections,
            client_timeout: self.client_timeout,
        };
        // Not `crate::open`, whose promise of a single thread a server cannot keep.
        let server = Server::start(Ramet::open(config)?, settings)?;
        if !self.quiet {
            let address = reachable(server.address());
            output::line(format_args!("export E2B_API_URL=http://{address}"))?;
            output::line(format_args!("export E2B_SANDBOX_URL=http://{address}"))?;
            output::line(format_args!("export E2B_API_KEY={}", server.api_key()))?;
        }
        Ok(server.run()?)
    }
}

fn reachable(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, address.port()).into(),
    }
}
