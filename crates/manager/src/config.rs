//! Settings: `RAMET_*` variables first, then `config.toml` in the home folder.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use ramet_cgroup::CpuSet;
use ramet_core::{Context, Error, Result, found};
use ramet_hypervisor::CpuModel;
use ramet_spawn::{ForkedSpawner, Spawner};
use serde::{Deserialize, Serialize};

/// Where VMs run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HostKind {
    /// On this machine's KVM.
    #[default]
    Native,
    /// Inside one emulated machine. For trying and testing: it is no security boundary.
    Emulated,
}

impl FromStr for HostKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "native" => Ok(Self::Native),
            "emulated" => Ok(Self::Emulated),
            _ => Err(Error::invalid(format_args!("{text:?} is not native or emulated"))),
        }
    }
}

impl std::fmt::Display for HostKind {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(if *self == Self::Native { "native" } else { "emulated" })
    }
}

/// How a [`crate::Ramet`] is set up.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Holds all state.
    #[serde(skip)]
    pub home: PathBuf,
    /// The `ramet` binary, which VMMs are started from. The default is to look in `PATH`.
    #[serde(skip)]
    pub binary: PathBuf,
    /// Where VMs run.
    pub host: HostKind,
    /// Holds the guest kernel, which homes can share. The default is `cache` in the home folder.
    pub cache: Option<PathBuf>,
    /// What VMs and templates boot with, unless their shape says otherwise.
    pub cpu_model: CpuModel,
    /// The host CPUs that VMs may use. The default is all.
    pub cpu_fence: Option<CpuSet>,
    /// A delegated cgroup v2 folder to keep VMs under.
    pub cgroup: Option<PathBuf>,
    /// Caps a restoring VMM from its start, and not only from just before its guest runs.
    pub arm_at_spawn: bool,
    /// The CPUs of the emulated host.
    pub emulated_cpus: u8,
    /// The RAM of the emulated host, in MiB.
    pub emulated_memory_mib: u64,
    /// Programs to put into the emulated host, for benchmarks: each a path here, and its path there.
    #[doc(hidden)]
    #[serde(skip)]
    pub emulated_files: Vec<(PathBuf, PathBuf)>,
    /// Never contacts a registry.
    pub offline: bool,
    /// The name server for guests. The default is this machine's.
    pub dns: Option<std::net::SocketAddr>,
    /// Which events VMMs and helpers log, such as `debug` or `ramet_vmm=trace`. The default is `warn`.
    pub log: Option<String>,
    #[serde(skip)]
    pub(crate) forked_spawner: Option<Arc<Spawner>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            home: PathBuf::new(),
            binary: "ramet".into(),
            host: HostKind::Native,
            cache: None,
            cpu_model: CpuModel::default(),
            cpu_fence: None,
            cgroup: None,
            arm_at_spawn: false,
            emulated_cpus: ramet_emulator::DEFAULT_CPUS,
            emulated_memory_mib: ramet_emulator::DEFAULT_MEMORY >> 20,
            emulated_files: Vec::new(),
            offline: false,
            dns: None,
            log: None,
            forked_spawner: None,
        }
    }
}

impl Config {
    /// The settings that the `ramet` command would use.
    pub fn load() -> Result<Self> {
        let data = variable::<PathBuf>("XDG_DATA_HOME")?;
        let data = data.or_else(|| Some(ramet_image::home_folder()?.join(".local/share")));
        let home = variable("RAMET_HOME")?.or(data.map(|data| data.join("ramet")));
        Self::load_from(&home.ok_or_else(|| Error::invalid("set RAMET_HOME, or HOME"))?)
    }

    /// The settings of another home folder.
    pub fn load_from(home: &Path) -> Result<Self> {
        let home = std::path::absolute(home).cannot("find the home folder")?;
        let path = home.join("config.toml");
        let text = found(std::fs::read_to_string(&path))
            .cannot(format_args!("read {}", path.display()))?;
        let file = text
            .map_or_else(|| Ok(Self::default()), |text| toml::from_str(&text))
            .map_err(|error| Error::invalid(format_args!("{}: {error}", path.display())))?;
        let chosen =
            found(std::fs::read_to_string(home.join("host"))).cannot("read the choice of host")?;
        let chosen = chosen.map(|text| text.trim().parse()).transpose()?;
        let log = variable("RAMET_LOG")?.or(file.log);
        if let Err(why) = ramet_spawn::log::parse_filter(log.as_deref()) {
            return Err(Error::invalid(format_args!("RAMET_LOG, or the `log` setting: {why}")));
        }
        Ok(Self {
            host: variable("RAMET_HOST")?.or(chosen).unwrap_or(file.host),
            binary: variable("RAMET_BINARY")?.unwrap_or(file.binary),
            cache: variable("RAMET_CACHE")?.or(file.cache),
            cpu_model: variable("RAMET_CPU_MODEL")?.unwrap_or(file.cpu_model),
            cpu_fence: variable("RAMET_CPU_FENCE")?.or(file.cpu_fence),
            cgroup: variable("RAMET_CGROUP")?.or(file.cgroup),
            arm_at_spawn: variable("RAMET_ARM_AT_SPAWN")?.unwrap_or(file.arm_at_spawn),
            emulated_cpus: variable("RAMET_EMULATED_CPUS")?.unwrap_or(file.emulated_cpus),
            emulated_memory_mib: variable("RAMET_EMULATED_MEMORY_MIB")?
                .unwrap_or(file.emulated_memory_mib),
            dns: variable("RAMET_DNS")?.or(file.dns),
            offline: variable("RAMET_OFFLINE")?.unwrap_or(file.offline),
            emulated_files: Vec::new(),
            log,
            forked_spawner: None,
            home,
        })
    }

    /// Makes `host` the default for this home folder.
    pub fn choose_host(&self, host: HostKind) -> Result<()> {
        self.make_home()?;
        std::fs::write(self.home.join("host"), format!("{host}\n"))
            .cannot("save the choice of host")
    }

    /// Starts processes through a spawner that this process has forked, which saves an `exec`. Set
    /// the home folder and the binary first.
    #[doc(hidden)]
    pub fn use_spawner(&mut self, forked: ForkedSpawner) {
        self.forked_spawner = Some(self.new_spawner(Some(forked)));
    }

    /// Where the guest kernel is kept.
    pub fn cache_folder(&self) -> PathBuf {
        self.cache.clone().unwrap_or_else(|| self.home.join("cache"))
    }

    /// Snapshots hold all of a guest's secrets, so the folder is closed to others even if it was there.
    pub(crate) fn make_home(&self) -> Result<()> {
        let make = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.home)?;
            refuse_network_file_system(rustix::fs::statfs(&self.home)?.f_type)?;
            if rustix::fs::stat(&self.home)?.st_mode & 0o077 != 0 {
                rustix::fs::chmod(&self.home, rustix::fs::Mode::RWXU)?;
            }
            std::io::Result::Ok(())
        };
        make().cannot(format_args!("use {} as RAMET_HOME", self.home.display()))
    }

    pub(crate) fn node_settings(&self) -> ramet_node::Settings {
        ramet_node::Settings {
            cpu_fence: self.cpu_fence.clone(),
            cgroup: self.cgroup.clone(),
            arm_at_spawn: self.arm_at_spawn,
        }
    }

    pub(crate) fn spawner(&self) -> Arc<Spawner> {
        self.forked_spawner.clone().unwrap_or_else(|| self.new_spawner(None))
    }

    fn new_spawner(&self, forked: Option<ForkedSpawner>) -> Arc<Spawner> {
        Arc::new(Spawner::new(self.binary.clone(), self.home.join("spawner"), forked))
    }
}

/// Locks on folders are how Ramet tells that a VM or a command is alive. Another machine would not see
/// them, and would clean up after what it took for dead.
fn refuse_network_file_system(kind: rustix::fs::FsWord) -> std::io::Result<()> {
    const NFS: i64 = 0x6969;
    const SMB: [i64; 2] = [0xfe53_4d42, 0xff53_4d42];
    if kind == NFS || SMB.contains(&kind) {
        let why = "it is on a network file system; set RAMET_HOME to a folder on a local disk";
        return Err(std::io::Error::other(why));
    }
    Ok(())
}

/// An empty variable is an unset one.
fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>> {
    let bad = |why: &dyn std::fmt::Display| Error::invalid(format_args!("{name}: {why}"));
    match std::env::var(name) {
        Ok(text) if !text.is_empty() => text.parse().map(Some).map_err(|why| bad(&why)),
        Ok(_) | Err(std::env::VarError::NotPresent) => Ok(None),
        Err(why) => Err(bad(&why)),
    }
}
