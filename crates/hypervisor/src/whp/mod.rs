//! The Windows Hypervisor Platform back end, with WHP's local APICs and our IOAPIC.
//!
//! It compiles on every host, and only `Whp::system` needs Windows. `docs/guides/windows.md`
//! says what has run where.
#![expect(non_upper_case_globals, reason = "matches on Microsoft's constants")]

mod api;
mod call;
mod capability;
mod cpu_model;
mod emulator;
pub mod lazy;
mod partition;
mod state;
#[cfg(windows)]
mod system;
mod vcpu;

use std::sync::Arc;

use ramet_memory::Ram;
use ramet_snapshot::Sections;
use windows_sys::Win32::System::Hypervisor::*;

pub use self::api::Api;
use self::call::narrow;
use self::cpu_model::CpuModel;
use self::lazy::{Options, Origin, Registry, Report};
use self::partition::Partition;
use self::state::Saved;
#[cfg(windows)]
pub use self::system::System;
pub use self::vcpu::WhpVcpu;
use crate::{Error, Hypervisor, Msi, Platform, Result, Vm};

pub struct Whp {
    api: Arc<dyn Api>,
    host: CpuModel,
    options: Options,
}

impl Whp {
    /// This machine's hypervisor. A process can have one VM on it at a time.
    #[cfg(windows)]
    pub fn system() -> Result<Self> {
        Self::new(Arc::new(System::load()?))
    }

    /// Fails if the hypervisor is absent, or lacks something that the back end needs.
    pub fn new(api: Arc<dyn Api>) -> Result<Self> {
        Ok(Self { host: CpuModel::of_host(&*api)?, api, options: Options::default() })
    }

    /// The same hypervisor, whose VMs have their RAM registered as `options` say.
    pub fn with_options(&self, options: Options) -> Self {
        Self { api: self.api.clone(), host: self.host.clone(), options }
    }

    fn create_partition(&self, ram: &Arc<Ram>, vcpus: u8, model: &CpuModel) -> Result<Partition> {
        let mut partition = Partition::create(self.api.clone(), ram.clone())?;
        model.apply(&partition, &self.host)?;
        partition.set_up(vcpus)?;
        Ok(partition)
    }
}

impl Hypervisor for Whp {
    type Vm = WhpVm;

    fn platform(&self) -> Result<Platform> {
        Ok(self.host.platform())
    }

    fn create_vm(
        &self,
        ram: Arc<Ram>,
        count: u8,
        saved: Option<&Sections>,
    ) -> Result<(WhpVm, Vec<WhpVcpu>)> {
        let mut model = saved.map_or(Ok(self.host.clone()), Sections::get)?;
        let mut partition = self.create_partition(&ram, count, &model)?;
        if saved.is_none()
            && let unsavable = state::unsavable_features(&partition, &model)?
            && !unsavable.is_empty()
        {
            for feature in unsavable {
                model.hide(feature);
            }
            partition = self.create_partition(&ram, count, &model)?;
        }
        let boundaries = ram.host_boundaries();
        let plan = lazy::plan(ram.layout(), Origin::of(saved), &self.options);
        let plan: Vec<_> = plan.iter().flat_map(|piece| piece.cut_at(&boundaries)).collect();
        let registry = Arc::new(Registry::new(partition, &plan, count)?);
        let vcpus = (0..count).map(|index| WhpVcpu::new(registry.clone(), index.into()));
        let vcpus = vcpus.collect::<Result<_>>()?;
        Ok((WhpVm { registry, model }, vcpus))
    }
}

pub struct WhpVm {
    registry: Arc<Registry<Partition>>,
    model: CpuModel,
}

impl WhpVm {
    /// How RAM has been registered so far, and what that has cost.
    pub fn registration(&self) -> Report {
        self.registry.report()
    }
}

impl Vm for WhpVm {
    type Vcpu = WhpVcpu;

    fn interrupt(&self, message: Msi) -> Result<()> {
        let deliver = |control| self.registry.mapper().request_interrupt(&control);
        interrupt_control(message).and_then(deliver).map_err(|error| self.registry.end(error))
    }

    fn save(&self, vcpus: &mut [&mut WhpVcpu], to: &mut Sections) -> Result<()> {
        self.registry.check()?;
        to.put(&Saved::take(self.registry.mapper(), narrow(vcpus.len()), &self.model)?);
        to.put(&self.model);
        Ok(())
    }

    fn restore(&self, vcpus: &mut [&mut WhpVcpu], from: &Sections) -> Result<()> {
        from.get::<Saved>()?.load(self.registry.mapper(), narrow(vcpus.len()), &self.model)
    }

    /// WHP has no call that flushes a TLB, but no translation outlives its page's registration.
    fn forget_translations(&self, _: &mut [&mut WhpVcpu]) -> Result<()> {
        self.registry.start_over()
    }
}

fn interrupt_control(Msi { address, data }: Msi) -> Result<WHV_INTERRUPT_CONTROL> {
    // WHP numbers its interrupt types as the APIC does its delivery modes.
    let kind = data >> 8 & 7;
    let (WHvX64InterruptTypeFixed
    | WHvX64InterruptTypeLowestPriority
    | WHvX64InterruptTypeNmi
    | WHvX64InterruptTypeInit) = kind.cast_signed()
    else {
        return Err(Error::Guest(format!("WHP has no interrupt delivery mode {kind}")));
    };
    let logical = address >> 2 & 1;
    let level = data >> 15 & 1;
    Ok(WHV_INTERRUPT_CONTROL {
        _bitfield: (kind | logical << 8 | level << 12).into(),
        Destination: address >> 12 & 0xff,
        Vector: data & 0xff,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_destination_mode_and_vector() {
        let fields = |address, data| {
            let control = interrupt_control(Msi { address, data }).ok()?;
            Some((control._bitfield, control.Destination, control.Vector))
        };
        assert_eq!(fields(0xfee0_3000, 0x0021), Some((0, 3, 0x21)));
        assert_eq!(fields(0xfeef_f004, 0x81fe), Some((0x1101, 0xff, 0xfe)));
        assert_eq!(fields(0xfee0_0000, 0x0400), Some((4, 0, 0)));
        assert_eq!(fields(0xfee0_0000, 0x0200), None, "an SMI");
    }
}
