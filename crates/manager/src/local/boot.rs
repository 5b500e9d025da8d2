//! Cold boots: of a new VM, and of a stopped one from its disk.

use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::Local;
use super::launch::Stopwatch;
use super::store::{BootFiles, Spec};
use super::vm::Vm;
use crate::state::Action;
use crate::{Error, Grants, Name, Result, State, VmInfo};

/// A VM to boot.
#[derive(Debug, Serialize, Deserialize)]
pub struct NewVm {
    pub name: Name,
    pub spec: Spec,
    /// The image disk of a Linux VM.
    pub disk: Option<Name>,
    pub grants: Grants,
}

impl Local {
    pub fn boot(&self, new: NewVm) -> Result<VmInfo> {
        self.boot_as(new, false)?.0.info()
    }

    /// The VM ends with the returned socket.
    pub fn boot_throwaway(&self, new: NewVm) -> Result<UnixStream> {
        Ok(self.boot_as(new, true)?.1)
    }

    fn boot_as(
        &self,
        NewVm { name, spec, disk, grants }: NewVm,
        throwaway: bool,
    ) -> Result<(Vm, UnixStream)> {
        let watch = Stopwatch::start();
        spec.layout.check_reach(self.facts()?.platform.address_bits).map_err(Error::invalid)?;
        let start = self.boot_files(&spec.boot)?;
        let mut record =
            self.new_record(spec, self.facts()?.platform.clone(), grants, throwaway)?;
        let (holder, layers) = disk.map(|disk| self.open_disk(&disk)).transpose()?.unzip();
        record.disk = layers.unwrap_or_default();
        let vm = Vm::reserve(&self.config.home, &name, record)?;
        holder.into_iter().try_for_each(|folder| vm.record.disk.link(&folder, &vm.folder))?;
        let (vm, lifeline) = self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?;
        vm.sync_if_lasting([])?;
        Ok((vm, lifeline))
    }

    /// `stock` takes the place of the files of a VM that booted the stock kernel.
    pub fn start(&self, name: Name, stock: Option<BootFiles>, grants: Grants) -> Result<VmInfo> {
        let (watch, mut vm) = (Stopwatch::start(), self.lock(&name)?);
        vm.permit(Action::Start)?;
        let record = &mut vm.record;
        if let Some(stock) = stock.filter(|_| record.spec.boot.stock) {
            record.spec.boot = stock;
            record.spec.linux.iter_mut().for_each(|linux| linux.protocol = ramet_protocol::VERSION);
        }
        let start = self.boot_files(&record.spec.boot)?;
        record.platform = self.facts()?.platform.clone();
        (record.origin, record.parent, record.restore) = (None, None, None);
        self.regrant(record, grants)?;
        vm.enter(State::Starting)?;
        self.load(vm, start, None, watch)?.arm(None)?.resume()?.commit()?.0.info()
    }
}
