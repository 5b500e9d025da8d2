//! Flags that several commands take.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, value_parser};
use ramet_manager::{
    Attributes, Clones, CpuLimits, CpuModel, CpuSet, Exec, Grants, Name, Policy, Port, RestoreMode,
    RestoreOptions, Rule, Shape, Zone,
};

pub use crate::size::size;

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

fn zone(text: &str) -> Result<Zone> {
    let mut zone =
        Zone { id: String::new(), bytes: 0, attributes: Attributes::default(), numa_node: None };
    for setting in text.split(',') {
        let (key, value) = setting.split_once('=').unwrap_or((setting, "on"));
        let on = || match value {
            "on" | "true" => Ok(true),
            "off" | "false" => Ok(false),
            _ => bail!("{key} is on or off"),
        };
        match key.trim() {
            "id" => zone.id = value.parse::<Name>()?.to_string(),
            "size" => zone.bytes = size(value)?,
            "shared" => zone.attributes.shared = on()?,
            "hugepages" => zone.attributes.hugepages = on()?,
            "mergeable" => zone.attributes.mergeable = on()?,
            "reserve" => zone.attributes.reserve = on()?,
            "host_numa_node" => {
                zone.numa_node = Some(value.parse().context("host_numa_node is a number")?)
            }
            _ => bail!(
                "the keys are id, size, shared, hugepages, mergeable, reserve and host_numa_node"
            ),
        }
    }
    if zone.id.is_empty() || zone.bytes == 0 {
        bail!("a zone needs an id and a size");
    }
    Ok(zone)
}

#[derive(Args)]
#[command(next_help_heading = "Hardware")]
pub struct ShapeFlags {
    /// vCPUs, from 1 to 32 [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    cpus: Option<u8>,
    /// The CPU that the guest sees. With baseline, a mixed fleet can share snapshots [default: host]
    #[arg(long, value_name = "host|baseline")]
    cpu_model: Option<CpuModel>,
    /// RAM, from 64M to 64G [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// The most RAM that clones can grow to
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<u64>,
    /// The sparse disk [default: the image plus 8G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    disk: Option<u64>,
    /// Back RAM with shared memory
    #[arg(long)]
    shared_memory: bool,
    /// Back RAM with the host's pool of huge pages
    #[arg(long)]
    hugepages: bool,
    /// Let the host merge equal pages (KSM)
    #[arg(long)]
    mergeable: bool,
    /// Count all of RAM against the host's commit limit
    #[arg(long)]
    reserve: bool,
    /// Transparent huge pages [default: on]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thp: Option<bool>,
    /// A part of RAM: id=NAME,size=SIZE[,shared][,hugepages][,mergeable][,reserve][,host_numa_node=N]
    #[arg(long, value_name = "ZONE", value_parser = zone)]
    memory_zone: Vec<Zone>,
}

impl From<ShapeFlags> for Shape {
    fn from(flags: ShapeFlags) -> Self {
        let ShapeFlags {
            cpus, memory, max_memory, disk, hugepages, mergeable, reserve, thp, ..
        } = flags;
        let attributes = Attributes { shared: flags.shared_memory, hugepages, mergeable, reserve };
        let zones = flags.memory_zone;
        Self { cpus, cpu_model: flags.cpu_model, memory, max_memory, disk, attributes, thp, zones }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct GrantFlags {
    /// Share of the CPUs against other VMs, from 1 to 10000 [default: the vCPUs]
    #[arg(long, value_name = "N")]
    cpu_weight: Option<u64>,
    /// The period of the quota [default: 100000]
    #[arg(long, value_name = "US")]
    cpu_period_us: Option<u64>,
    /// CPU time in each period [default: a period for each vCPU]
    #[arg(long, value_name = "US")]
    cpu_quota_us: Option<u64>,
    /// Unused quota that can be saved up [default: one quota]
    #[arg(long, value_name = "US")]
    cpu_burst_us: Option<u64>,
    /// Host CPUs to run on, like 0-3,8
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<CpuSet>,
    /// Let it reach public addresses
    #[arg(long, help_heading = "Network")]
    net: bool,
    /// Let it reach only what is listed: NAME, *.NAME, ADDRESS or CIDR, each with an optional :PORT
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    allow: Vec<Rule>,
    /// Publish a TCP port, on 127.0.0.1 unless ADDR is given. Host port 0 picks a free one
    #[arg(short, long, value_name = "[ADDR:]HOST:GUEST", help_heading = "Network")]
    publish: Vec<Port>,
}

impl From<GrantFlags> for Grants {
    fn from(flags: GrantFlags) -> Self {
        let cpu = CpuLimits {
            weight: flags.cpu_weight,
            period_us: flags.cpu_period_us,
            quota_us: flags.cpu_quota_us,
            burst_us: flags.cpu_burst_us,
            cpus: flags.cpuset_cpus,
        };
        let network = if flags.allow.is_empty() {
            flags.net.then_some(Policy::Public)
        } else {
            Some(Policy::Only(flags.allow))
        };
        Self { cpu, network, ports: flags.publish, disk: Default::default() }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Restoring")]
pub struct RestoreFlags {
    /// How memory is loaded
    #[arg(long, value_name = "MODE", default_value = "mmap", value_parser = restore_mode())]
    restore_mode: RestoreMode,
    /// Fail where mmap would fall back to copy
    #[arg(long)]
    strict: bool,
    /// With copy: allocate all of RAM before the guest runs
    #[arg(long)]
    prefault: bool,
    /// Grow RAM to this, up to the --max-memory that it booted with. For an image: its RAM
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    #[command(flatten)]
    grants: GrantFlags,
}

fn restore_mode() -> impl TypedValueParser<Value = RestoreMode> {
    PossibleValuesParser::new(["mmap", "ondemand", "copy"])
        .try_map(|name| serde_json::from_value(name.into()))
}

impl From<RestoreFlags> for RestoreOptions {
    fn from(RestoreFlags { restore_mode, strict, prefault, memory, grants }: RestoreFlags) -> Self {
        Self { mode: restore_mode, strict, prefault, memory, grants: grants.into() }
    }
}

#[derive(Args)]
pub struct CloneFlags {
    /// Name the one clone
    #[arg(long, conflicts_with = "count")]
    name: Option<Name>,
    /// How many to make
    #[arg(short = 'n', long, default_value_t = 1)]
    count: u32,
}

impl From<CloneFlags> for Clones {
    fn from(flags: CloneFlags) -> Self {
        flags.name.map_or(Self::Count(flags.count), Self::Named)
    }
}

#[derive(Args)]
pub struct ExecFlags {
    /// Pass stdin to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Set a variable, or with no value pass yours on
    #[arg(short, long, value_name = "K=V")]
    env: Vec<OsString>,
    /// The command's working folder
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// USER[:GROUP], by name or number
    #[arg(short, long)]
    user: Option<String>,
    /// Kill the command after this long, like 30s, and exit with 124
    #[arg(long, value_name = "T", value_parser = duration)]
    timeout: Option<Duration>,
}

impl ExecFlags {
    pub fn command(&self, argv: Vec<OsString>) -> Exec {
        let env = self.env.iter().filter_map(|entry| {
            let mut parts =
                entry.as_bytes().splitn(2, |byte| *byte == b'=').map(std::ffi::OsStr::from_bytes);
            let key = parts.next()?;
            Some((key.into(), parts.next().map(Into::into).or_else(|| std::env::var_os(key))?))
        });
        Exec {
            argv,
            env: env.collect(),
            workdir: self.workdir.clone(),
            user: self.user.clone(),
            terminal: self.tty.then(crate::terminal::terminal_size),
            timeout: self.timeout,
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_parse_as_people_write_them() {
        for text in ["512M", "512m", "512MB", "512MiB", "512 MiB", "0.5G", "536870912", "512M\r"] {
            assert_eq!(size(text).unwrap(), 512 << 20, "{text:?}");
        }
        for text in ["1.5", "1500ms", "1s 500ms"] {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(1500), "{text:?}");
        }
        assert!(size("lots").is_err() && size("-1M").is_err() && duration("-1").is_err());
    }
}
