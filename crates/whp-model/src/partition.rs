//! A partition: its properties, its memory, its clock and its processors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use windows_sys::Win32::System::Hypervisor::*;
use zerocopy::FromBytes;

use crate::kvm::{SLOT_READ_ONLY, Slot, Vm};
use crate::processor::{Processor, Wait};
use crate::{linux, lock};

pub const DEADLINE_TIMER: u64 = 1 << 17;
/// RDTSCP and IBRS; CET and the TSC-deadline timer; XSAVE with supervisor state.
pub const FEATURES: [u64; 3] = [1 << 38 | 1 << 44, 1 << 8 | DEADLINE_TIMER, 1 | 1 << 12];
pub const GPA_ACCESS_FAULT_EXIT: u64 = 1 << 14;

#[derive(Default)]
pub struct Partition {
    properties: Mutex<BTreeMap<WHV_PARTITION_PROPERTY_CODE, Vec<u8>>>,
    /// Exists once the partition is set up.
    vm: OnceLock<Vm>,
    mappings: Mutex<Vec<Mapping>>,
    /// What has been populated since it was mapped.
    populated: Mutex<Vec<Range<u64>>>,
    processors: Mutex<BTreeMap<u32, Arc<Processor>>>,
    /// The TSC, while time is suspended.
    suspended_at: Mutex<Option<u64>>,
}

#[derive(Clone)]
pub struct Mapping {
    pub range: Range<u64>,
    pub host: usize,
    pub writable: bool,
    slot: u32,
}

impl Mapping {
    fn check_backing(&self) -> Result<()> {
        let size = usize::try_from(self.range.end - self.range.start)?;
        let range = &self.range;
        ensure!(linux::is_mapped(self.host, size), "the memory behind {range:#x?} has been freed");
        #[cfg(windows)]
        ensure!(
            crate::wine::allocation_of(self.host)
                == crate::wine::allocation_of(self.host + size - 1),
            "{range:#x?} spans two allocations"
        );
        Ok(())
    }
}

impl Partition {
    pub fn set_property(&self, code: WHV_PARTITION_PROPERTY_CODE, value: &[u8]) -> Result<()> {
        ensure!(self.vm.get().is_none(), "the partition is set up already");
        let size = match code {
            WHvPartitionPropertyCodeProcessorCount
            | WHvPartitionPropertyCodeLocalApicEmulationMode => 4,
            WHvPartitionPropertyCodeProcessorXsaveFeatures
            | WHvPartitionPropertyCodeExtendedVmExits
            | WHvPartitionPropertyCodeProcessorClockFrequency => 8,
            WHvPartitionPropertyCodeProcessorFeaturesBanks => 24,
            _ => bail!("property {code:#x} is not modelled"),
        };
        ensure!(value.len() == size, "property {code:#x} has {size} bytes");
        lock(&self.properties).insert(code, value.to_vec());
        Ok(())
    }

    pub fn property<T: FromBytes>(&self, code: WHV_PARTITION_PROPERTY_CODE) -> Option<T> {
        T::read_from_bytes(lock(&self.properties).get(&code)?).ok()
    }

    pub fn set_up(&self) -> Result<()> {
        self.property::<u32>(WHvPartitionPropertyCodeProcessorCount)
            .context("no processor count")?;
        let apic = self.property(WHvPartitionPropertyCodeLocalApicEmulationMode);
        ensure!(apic == Some(WHvX64LocalApicEmulationModeXApic), "the model needs an xAPIC");
        let banks = self.property(WHvPartitionPropertyCodeProcessorFeaturesBanks);
        let [count, first, second]: [u64; 3] = banks.context("no processor features")?;
        ensure!(
            count == 2 && first & !FEATURES[0] == 0 && second & !FEATURES[1] == 0,
            "bad features"
        );
        ensure!(second & 1 << 8 == 0, "CET is offered, and the model has no way to save its state");

        let vm = Vm::new(self.has_deadline_timer())?;
        self.vm.set(vm).ok().context("the partition is set up already")
    }

    pub fn check_backing(&self) -> Result<()> {
        lock(&self.mappings).iter().try_for_each(Mapping::check_backing)
    }

    pub fn map(&self, host: usize, gpa: u64, size: u64, flags: i32) -> Result<()> {
        ensure!(size > 0 && (host as u64 | gpa | size).is_multiple_of(4096), "not whole pages");
        let always = WHvMapGpaRangeFlagRead | WHvMapGpaRangeFlagExecute;
        ensure!(flags & !WHvMapGpaRangeFlagWrite == always, "flags {flags:#x} are not modelled");
        let mut mappings = lock(&self.mappings);
        let overlaps = |old: &Mapping| old.range.start < gpa + size && gpa < old.range.end;
        ensure!(!mappings.iter().any(overlaps), "{gpa:#x} would silently replace a mapping");
        let slot = (0..).find(|slot| mappings.iter().all(|old| old.slot != *slot)).unwrap();
        let mapping = Mapping { range: gpa..gpa + size, host, writable: flags != always, slot };
        mapping.check_backing()?;
        self.set_slot(&mapping, size)?;
        mappings.push(mapping);
        Ok(())
    }

    pub fn unmap(&self, gpa: u64, size: u64) -> Result<()> {
        let mut mappings = lock(&self.mappings);
        let index = mappings.iter().position(|mapping| mapping.range == (gpa..gpa + size));
        let mapping =
            mappings.remove(index.with_context(|| format!("{gpa:#x} was not mapped so"))?);
        mapping.check_backing()?;
        lock(&self.populated).retain(|range| !mapping.range.contains(&range.start));
        self.set_slot(&mapping, 0)
    }

    pub fn populate(&self, range: Range<u64>) -> Result<()> {
        let is_mapped = |page| self.find(page).is_some();
        ensure!(range.clone().step_by(4096).all(is_mapped), "only what is mapped can be populated");
        lock(&self.populated).push(range);
        Ok(())
    }

    /// Whether an access to this mapped address has to wait for the caller to populate it.
    pub fn awaits_populating(&self, gpa: u64) -> bool {
        let exits: u64 = self.property(WHvPartitionPropertyCodeExtendedVmExits).unwrap_or(0);
        exits & GPA_ACCESS_FAULT_EXIT != 0
            && !lock(&self.populated).iter().any(|range| range.contains(&gpa))
    }

    pub fn find(&self, gpa: u64) -> Option<Mapping> {
        lock(&self.mappings).iter().find(|mapping| mapping.range.contains(&gpa)).cloned()
    }

    /// In the order that they were mapped.
    pub fn mapped(&self) -> Vec<Range<u64>> {
        lock(&self.mappings).iter().map(|mapping| mapping.range.clone()).collect()
    }

    pub fn create_processor(&self, vp: u32) -> Result<()> {
        let count = self.property::<u32>(WHvPartitionPropertyCodeProcessorCount);
        ensure!(count.is_some_and(|count| vp < count), "processor {vp} is past the count");
        lock(&self.processors).insert(vp, Arc::new(Processor::new(self.vm()?.create_vcpu(vp)?)));
        Ok(())
    }

    pub fn delete_processor(&self, vp: u32) -> Result<()> {
        let processor = lock(&self.processors).remove(&vp).context("there is no such processor")?;
        processor.stopped().map(drop)
    }

    pub fn processor(&self, vp: u32) -> Result<Arc<Processor>> {
        lock(&self.processors).get(&vp).cloned().context("there is no such processor")
    }

    fn all_stopped(&self) -> bool {
        lock(&self.processors).values().all(|processor| !processor.is_running())
    }

    pub fn run(
        &self,
        vp: u32,
        scripted: Option<WHV_RUN_VP_EXIT_CONTEXT>,
    ) -> Result<WHV_RUN_VP_EXIT_CONTEXT> {
        *lock(&self.suspended_at) = None;
        let processor = self.processor(vp)?;
        scripted.map_or_else(|| processor.run(self), Ok)
    }

    pub fn suspend_time(&self) -> Result<()> {
        ensure!(self.all_stopped(), "no processor may be running");
        let now = self.processor(0)?.stopped()?.tsc()?;
        lock(&self.suspended_at).get_or_insert(now);
        Ok(())
    }

    pub fn registers(&self, vp: u32, names: &[WHV_REGISTER_NAME]) -> Result<Vec<u128>> {
        if names == [WHvX64RegisterTsc] {
            return Ok(vec![
                lock(&self.suspended_at).context("the TSC is read on the run")?.into(),
            ]);
        }
        self.check_offered(names.iter())?;
        let processor = self.processor(vp)?;
        let mut core = processor.stopped()?;
        core.retry(self, Wait::Never)?;
        core.registers(names)
    }

    pub fn set_registers(&self, vp: u32, values: &BTreeMap<WHV_REGISTER_NAME, u128>) -> Result<()> {
        if let Some(tsc) = values.get(&WHvX64RegisterTsc) {
            let mut suspended_at = lock(&self.suspended_at);
            *suspended_at.as_mut().context("time runs on, so the TSCs would differ")? =
                (*tsc).try_into()?;
        }
        self.check_offered(values.keys())?;
        let processor = self.processor(vp)?;
        let mut core = processor.stopped()?;
        core.retry(self, Wait::Never)?;
        if core.retire(values)? { Ok(()) } else { core.set_registers(values) }
    }

    pub fn interrupt(&self, control: &WHV_INTERRUPT_CONTROL) -> Result<()> {
        let bits = u32::try_from(control._bitfield)?;
        let kind = bits & 0xff;
        let logical = bits >> 8 & 0xf;
        let level = bits >> 12;
        ensure!(kind <= 6 && logical <= 1 && level <= 1, "bad interrupt control {bits:#x}");
        let address = 0xfee0_0000 | control.Destination << 12 | logical << 2;
        let data = control.Vector | kind << 8 | level << 15;
        Ok(self.vm()?.signal_msi(address, data)?)
    }

    fn has_deadline_timer(&self) -> bool {
        let banks = self.property(WHvPartitionPropertyCodeProcessorFeaturesBanks);
        banks.is_some_and(|[_, _, second]: [u64; 3]| second & DEADLINE_TIMER != 0)
    }

    fn check_offered<'a>(&self, mut names: impl Iterator<Item = &'a i32>) -> Result<()> {
        let names_deadline = names.any(|name| *name == WHvX64RegisterTscDeadline);
        ensure!(self.has_deadline_timer() || !names_deadline, "there is no TSC-deadline timer");
        Ok(())
    }

    fn vm(&self) -> Result<&Vm> {
        self.vm.get().context("the partition is not set up")
    }

    fn set_slot(&self, mapping: &Mapping, size: u64) -> Result<()> {
        let slot = Slot {
            index: mapping.slot,
            flags: if mapping.writable { 0 } else { SLOT_READ_ONLY },
            address: mapping.range.start,
            size,
            host: mapping.host as u64,
        };
        // SAFETY: whoever maps memory keeps it until it is unmapped, which the model checks.
        Ok(unsafe { self.vm()?.set_slot(slot) }?)
    }
}
