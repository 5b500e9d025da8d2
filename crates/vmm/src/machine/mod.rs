//! The board and its vCPUs, on any hypervisor. A machine is made paused, by booting or restoring.

mod acpi;
mod board;
mod map;
#[cfg(target_os = "linux")]
mod peripherals;
mod pvh;
mod vcpus;

use std::sync::Arc;

pub use board::Board;
#[cfg(target_os = "linux")]
pub use peripherals::{DeviceList, Peripherals};
pub use pvh::Boot;
use ramet_devices::Notifier;
use ramet_hypervisor::{Hypervisor, Vcpu, Vm};
use ramet_memory::{GROWTH_STEP, PageSet, Ram};
use ramet_snapshot::Sections;

use self::vcpus::Vcpus;
use crate::error::{Error, Result};
pub use crate::stop::Stop;

pub const MAX_VCPUS: u8 = 32;

/// What a machine is made of.
pub struct Parts {
    pub ram: Arc<Ram>,
    pub vcpus: u8,
    /// Each vCPU's thread calls this first. No guest code runs until all of them have.
    pub confine_vcpu: fn() -> std::io::Result<()>,
    /// Is called when COM1 or another device needs the caller, and when the machine stops.
    pub notifier: Notifier,
    /// With a disk come all the other virtio devices.
    #[cfg(target_os = "linux")]
    pub disk: Option<ramet_devices::Disk>,
}

pub struct Machine<V: Vm> {
    vcpus: Vcpus<V::Vcpu>,
    board: Arc<Board>,
    vm: Arc<V>,
    ram: Arc<Ram>,
}

impl<V: Vm> Machine<V> {
    pub fn boot(hypervisor: &impl Hypervisor<Vm = V>, parts: Parts, boot: Boot) -> Result<Self> {
        let entry = pvh::load(&parts.ram, boot)?;
        let vcpus = parts.vcpus;
        let machine = Self::assemble(hypervisor, parts, None)?;
        let (tables, root) =
            acpi::tables(vcpus, machine.ram.layout(), machine.board.virtio_devices());
        pvh::write(&machine.ram, map::ACPI_TABLES.into(), &tables);
        pvh::write(&machine.ram, map::RSDP, &root);
        machine.vcpus.pause(|vcpus| vcpus[0].enter_pvh(entry, map::START_INFO))?;
        Ok(machine)
    }

    /// `parts.ram` already holds the snapshot's memory.
    pub fn restore(
        hypervisor: &impl Hypervisor<Vm = V>,
        parts: Parts,
        state: &Sections,
    ) -> Result<Self> {
        let machine = Self::assemble(hypervisor, parts, Some(state))?;
        machine.load(state)?;
        Ok(machine)
    }

    pub fn board(&self) -> &Board {
        &self.board
    }

    /// For what only one back end offers.
    pub fn vm(&self) -> &V {
        &self.vm
    }

    /// Pauses, and spares the guest its first fault on each of these pages.
    pub fn pre_fault(&self, addresses: &[std::ops::Range<u64>]) {
        self.vcpus.pause(|vcpus| vcpus[0].pre_fault(addresses));
    }

    pub fn resume(&self) {
        self.vcpus.resume();
    }

    /// Returns once no vCPU is running.
    pub fn pause(&self) {
        self.vcpus.pause(|_| {});
    }

    /// Pauses, and returns all state but RAM and the disk.
    pub fn save(&self) -> Result<Sections> {
        let mut state = Sections::default();
        self.vcpus.pause(|vcpus| self.vm.save(vcpus, &mut state))?;
        self.board.save(&mut state);
        Ok(state)
    }

    /// Pauses, and has `put_back` undo the guest's writes. It gets the pages that vCPUs have
    /// written, if the hypervisor knows, and returns those that need no longer be listed.
    pub fn undo_writes(
        &self,
        put_back: impl FnOnce(Option<Vec<u64>>) -> ramet_memory::Result<PageSet>,
    ) -> Result<()> {
        self.pause();
        let written = self.vm.written_pages()?;
        let restored = put_back(written)?;
        Ok(self.vm.forget_written(&restored)?)
    }

    /// Goes back to `state`. The caller has paused the machine, and put RAM and the disk back.
    pub fn rewind(&self, state: &Sections) -> Result<()> {
        self.vcpus.pause(|vcpus| self.vm.forget_translations(vcpus))?;
        self.load(state)
    }

    /// Tells the guest which generation it is, and how much RAM it has now.
    pub fn announce(&self, generation: [u8; 16]) {
        let steps = self.ram.layout().added / GROWTH_STEP;
        pvh::write(&self.ram, map::GENERATION_ID.into(), &generation);
        pvh::write(&self.ram, map::GROWTH.into(), &steps.to_le_bytes());
        self.board.events.pulse();
    }

    fn assemble(
        hypervisor: &impl Hypervisor<Vm = V>,
        parts: Parts,
        state: Option<&Sections>,
    ) -> Result<Self> {
        if !(1..=MAX_VCPUS).contains(&parts.vcpus) {
            return Err(Error::Refused("a VM has 1 to 32 vCPUs"));
        }
        let (vm, vcpus) = hypervisor.create_vm(parts.ram.clone(), parts.vcpus, state)?;
        let vm = Arc::new(vm);
        let board = Board::new(vm.clone(), parts.notifier);
        #[cfg(target_os = "linux")]
        let board = match parts.disk {
            Some(disk) => {
                let list =
                    state.map_or_else(|| Ok(DeviceList::current()), DeviceList::stored_in)?;
                board.with_peripherals(list, disk, &parts.ram)
            }
            None => board,
        };
        let board = Arc::new(board);
        let vcpus = Vcpus::spawn(vcpus, &board, parts.confine_vcpu)?;
        Ok(Self { vcpus, board, vm, ram: parts.ram })
    }

    fn load(&self, state: &Sections) -> Result<()> {
        self.vcpus.pause(|vcpus| self.vm.restore(vcpus, state))?;
        Ok(self.board.load(state)?)
    }
}
