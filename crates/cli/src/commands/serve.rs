//! `ramet serve`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use ramet_manager::{Config, DiskLimits, Grants, HostKind, Ramet};
use ramet_server::{JsonLines, ListedTemplate, Server, SettingNames, Settings};

use crate::flags::{self, GrantFlags};
use crate::{log, output};

/// The server's refusals name the flag that would allow the request.
const FLAG_NAMES: SettingNames = SettingNames {
    listen: "--listen",
    templates: "--template",
    internet: "--net",
    allow_list: "--allow",
    ports: "--publish",
    disk_reserve: "--min-free-disk",
    max_sandboxes: "--max-sandboxes",
    max_snapshots: "--max-snapshots",
    max_memory: "--max-total-memory",
    max_upload: "--max-upload",
    max_connections: "--max-connections",
    client_timeout: "--client-timeout",
};

#[derive(clap::Args)]
pub struct Serve {
    /// Port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:49982")]
    listen: SocketAddr,
    /// Let clients start this snapshot or image. One named `base` is their default
    #[arg(long, value_name = "[NAME=]SNAPSHOT|IMAGE")]
    template: Vec<ListedTemplate>,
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
    /// Free space to keep on the host's disk [default: a quarter of what is free, up to 4G]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    min_free_disk: Option<u64>,
    /// What one sandbox may write to its disk [default: half of what is free above the reserve]
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    max_sandbox_disk: Option<u64>,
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
        let disk = DiskLimits {
            max_written_bytes: self.max_sandbox_disk,
            reserve_bytes: self.min_free_disk,
        };
        let settings = Settings {
            listen: self.listen,
            domain: self.domain,
            templates: self.template,
            grants: Grants { disk, ..self.grants.into() },
            max_sandboxes: self.max_sandboxes,
            max_snapshots: self.max_snapshots,
            max_memory: self.max_total_memory.unwrap_or(host_memory),
            max_upload: self.max_upload,
            max_connections: self.max_connections,
            client_timeout: self.client_timeout,
            names: FLAG_NAMES,
        };
        log::start(JsonLines, config.log.as_deref().or(Some("info")))?;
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
