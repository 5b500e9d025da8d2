//! Reaches the emulated host, and starts it if need be.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ramet_core::{Context, Error, ErrorKind, Name, Result};
use ramet_emulator::{Emulator, Version};
use ramet_node::Settings;
use ramet_protocol::service::Service;
use ramet_protocol::wire;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::call::{Call, Reply, Request};
use crate::config::{Config, HostKind};
use crate::progress::Progress;
use crate::stock_kernel;

pub const HEAR_BACK: &str = "hear from the emulated host";

pub fn emulator_folder(config: &Config) -> PathBuf {
    config.home.join("emulated")
}

#[derive(Debug)]
pub struct Connector {
    config: Config,
    progress: Progress,
}

impl Connector {
    pub fn new(config: Config, progress: Progress) -> Self {
        Self { config, progress }
    }

    /// A stream to the agent of the emulated host itself.
    pub fn connect(&self, service: &Service) -> Result<UnixStream> {
        let config = &self.config;
        let folder = emulator_folder(config);
        let assets = stock_kernel::obtain(config, &self.progress)?;
        let is_starting = Emulator::status_in(&folder).is_ok_and(|status| status.is_none());
        let _step = is_starting.then(|| self.progress.step("starting the emulated host"));
        let binary = ramet_spawn::binary::pin(&config.binary)
            .cannot(format_args!("find {}", config.binary.display()))?;
        let mut settings = ramet_emulator::Config::new(folder, assets, binary);
        settings.extra_files.clone_from(&config.emulated_files);
        settings.cpus = config.emulated_cpus.into();
        settings.memory = config.emulated_memory_mib.saturating_mul(1 << 20);
        let connected = Emulator::new(settings).connect(service);
        connected.map_err(|error| Error::from_source(ErrorKind::Failed, error))
    }

    /// Starts a service, and sends it `call`.
    pub fn send(&self, call: Call) -> Result<UnixStream> {
        let argv = ["/bin/ramet", "__service", "/store"].map(String::from).into();
        let stream = self.connect(&Service::Inetd { argv })?;
        // The user's cgroup folder is on this machine, and means nothing in there.
        let settings = Settings { cgroup: None, ..self.config.node_settings() };
        let request = Request { settings, log_filter: self.config.log.clone(), call };
        // The request follows at once, which saves a round trip. A service of another version does
        // not read it, so that is the better reason to give if it cannot be sent.
        let sent = Version::send(&stream).and_then(|()| wire::send(&stream, &request));
        Version::expect(&stream).and(sent).cannot("reach the emulated host")?;
        Ok(stream)
    }

    /// For a call that needs nothing of the caller, and after which the connection carries a stream.
    pub fn open_stream(&self, call: Call) -> Result<UnixStream> {
        let stream = self.send(call)?;
        match wire::receive(&stream).cannot(HEAR_BACK)? {
            Reply::Done => receive_result::<()>(&stream).map(|()| stream),
            _ => Err(Error::failed("the emulated host answered out of turn")),
        }
    }
}

pub fn receive_result<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    wire::receive(stream).cannot(HEAR_BACK)?
}

/// How a helper process reaches the agents of VMs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AgentRoute {
    Native { home: PathBuf },
    Emulated { home: PathBuf, cache: PathBuf },
}

impl AgentRoute {
    pub fn of(config: &Config) -> Self {
        // A helper does not share our working folder.
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let home = absolute(config.home.clone());
        match config.host {
            HostKind::Native => Self::Native { home },
            HostKind::Emulated => Self::Emulated { home, cache: absolute(config.cache_folder()) },
        }
    }

    pub fn dial(&self, vm: &Name) -> Result<UnixStream> {
        match self.clone() {
            Self::Native { home } => ramet_node::dial_agent(&home, vm),
            Self::Emulated { home, cache } => {
                let binary = std::env::current_exe().cannot("find this program")?;
                let config = Config { home, cache: Some(cache), binary, ..Config::default() };
                Connector::new(config, Progress::default()).open_stream(Call::DialAgent(vm.clone()))
            }
        }
    }
}
