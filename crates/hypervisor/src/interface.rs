//! The traits that every back end implements, and the values that cross them.

use std::sync::Arc;

use ramet_memory::{PageSet, Ram};
use ramet_snapshot::Sections;

use crate::error::Result;
use crate::platform::Platform;

pub trait Hypervisor {
    type Vm: Vm;

    /// What guests that boot here may come to rely on.
    fn platform(&self) -> Result<Platform>;

    /// A VM whose vCPUs are in their reset state. `saved` is the state that will be restored into
    /// it, if any, and fixes the CPU model.
    fn create_vm(
        &self,
        ram: Arc<Ram>,
        vcpus: u8,
        saved: Option<&Sections>,
    ) -> Result<WithVcpus<Self::Vm>>;
}

pub type WithVcpus<V> = (V, Vec<<V as Vm>::Vcpu>);

/// Methods that take the vCPUs take all of them, in order, which shows that none is running.
pub trait Vm: Send + Sync + 'static {
    type Vcpu: Vcpu;

    /// A message that no APIC takes is the guest's own mistake, and no error.
    fn interrupt(&self, message: Msi) -> Result<()>;

    /// Adds all CPU, APIC and clock state to `to`.
    fn save(&self, vcpus: &mut [&mut Self::Vcpu], to: &mut Sections) -> Result<()>;

    /// Loads that state. The guest's clocks go on from where they were saved.
    fn restore(&self, vcpus: &mut [&mut Self::Vcpu], from: &Sections) -> Result<()>;

    /// Drops every cached translation, because RAM has changed under the guest's page tables.
    /// [`Self::restore`] must follow.
    fn forget_translations(&self, vcpus: &mut [&mut Self::Vcpu]) -> Result<()>;

    /// The pages that vCPUs have written since the first call, which starts the log and so gets
    /// nothing. Nor does any call where there is no such log. No vCPU may be running.
    fn written_pages(&self) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    /// Takes pages out of that log, until they are written again.
    fn forget_written(&self, _pages: &PageSet) -> Result<()> {
        Ok(())
    }
}

pub trait Vcpu: Send + 'static {
    /// Sets up the PVH entry state: flat 32-bit protected mode, with `ebx` at the start info.
    fn enter_pvh(&mut self, entry: u32, start_info: u32) -> Result<()>;

    /// Does ahead of time what the first [`Self::run`] on this thread would, and runs no guest code.
    fn adopt_thread(&mut self) {}

    /// Maps RAM for the guest ahead of its first touch, where the host can.
    fn pre_fault(&mut self, _addresses: &[std::ops::Range<u64>]) {}

    /// Runs the guest until it stops or is kicked. Always call it from the same thread.
    /// On return no access is half done, so the state can be saved.
    fn run(&mut self, bus: &dyn Bus) -> Result<Exit>;

    fn kicker(&self) -> Kicker;
}

/// Makes the present or the next [`Vcpu::run`] return, from any thread.
pub type Kicker = Box<dyn Fn() + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Kicked,
    TripleFault,
}

/// Where the guest's accesses go that are not to RAM.
pub trait Bus {
    fn read(&self, address: Address, data: &mut [u8]);
    fn write(&self, address: Address, data: &[u8]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Port(u16),
    Memory(u64),
}

/// An interrupt for a local APIC, as a message-signalled interrupt encodes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Msi {
    pub address: u32,
    pub data: u32,
}
