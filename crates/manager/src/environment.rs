//! What every call of the API works with.

use std::fs::File;
use std::sync::Arc;

use ramet_core::{Context, Result};
use ramet_guest::GuestAssets;
use ramet_node::{Host, Node};
use ramet_store::Folder;

use crate::config::{Config, HostKind};
use crate::emulated::client::EmulatedHost;
use crate::emulator_link::connector::Connector;
use crate::progress::Progress;
use crate::runtime::ProcessRuntime;
use crate::stock_kernel;

#[derive(Debug)]
pub struct Environment {
    pub config: Config,
    pub progress: Progress,
    pub host: Arc<dyn Host>,
}

impl Environment {
    pub fn new(config: Config, progress: Progress) -> Result<Self> {
        config.make_home()?;
        // Calls that need the binary report it if it is missing.
        _ = ramet_spawn::binary::pin(&config.binary);
        let runtime = ProcessRuntime::new(&config);
        let host: Arc<dyn Host> = match config.host {
            HostKind::Native => {
                Arc::new(Node::new(config.home.clone(), config.node_settings(), Arc::new(runtime)))
            }
            HostKind::Emulated => Arc::new(EmulatedHost::new(
                Connector::new(config.clone(), progress.clone()),
                runtime,
            )),
        };
        Ok(Self { config, progress, host })
    }

    /// The stock kernel, which is downloaded on first use.
    pub fn guest_assets(&self) -> Result<GuestAssets> {
        stock_kernel::obtain(&self.config, &self.progress)
    }

    /// A file with no name, on the home folder's file system.
    pub fn scratch_file(&self) -> Result<File> {
        let home = Folder::open(self.config.home.clone());
        home.and_then(|home| home.scratch()).cannot("make a scratch file")
    }
}
