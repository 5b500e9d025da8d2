//! A partition: its properties, its memory, its clock and its processors.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::{
    KVM_CAP_SPLIT_IRQCHIP, KVM_MAX_CPUID_ENTRIES, KVM_MEM_READONLY, kvm_enable_cap, kvm_msi,
    kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VmFd};
use windows_sys::Win32::System::Hypervisor::*;
use zerocopy::FromBytes;

use super::lock;
use super::processor::Processor;

/// RDTSCP and IBRS; CET and the TSC-deadline timer; XSAVE with supervisor state.
pub const FEATURES: [u64; 3] = [1 << 38 | 1 << 44, 1 << 8 | 1 << 17, 1 | 1 << 12];

pub struct Partition {
    kvm: Kvm,
    properties: Mutex<BTreeMap<WHV_PARTITION_PROPERTY_CODE, Vec<u8>>>,
    /// Exists once the partition is set up.
    vm: OnceLock<VmFd>,
    mappings: Mutex<Vec<Mapping>>,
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
        // SAFETY: with this flag the call changes nothing, and only fails on unmapped addresses.
        let result = unsafe { libc::msync(self.host as *mut _, size, libc::MS_ASYNC) };
        ensure!(result == 0, "the memory behind {:#x?} has been freed", self.range);
        Ok(())
    }
}

impl Partition {
    pub fn new() -> Result<Self> {
        let (properties, vm, mappings, processors, suspended_at) = Default::default();
        Ok(Self { kvm: Kvm::new()?, properties, vm, mappings, processors, suspended_at })
    }

    pub fn set_property(&self, code: WHV_PARTITION_PROPERTY_CODE, value: &[u8]) -> Result<()> {
        ensure!(self.vm.get().is_none(), "the partition is set up already");
        let size = match code {
            WHvPartitionPropertyCodeProcessorCount
            | WHvPartitionPropertyCodeLocalApicEmulationMode => 4,
            WHvPartitionPropertyCodeProcessorXsaveFeatures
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

        let vm = self.kvm.create_vm()?;
        vm.set_tss_address(0xfffb_d000)?;
        let args = [24, 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_SPLIT_IRQCHIP, args, ..Default::default() })?;
        self.vm.set(vm).ok().context("the partition is set up already")
    }

    /// Whatever is left must be something whose release was among the `failed` calls.
    pub fn check_end(&self, failed: &[&str]) -> Result<()> {
        lock(&self.mappings).iter().try_for_each(Mapping::check_backing)?;
        let mapped = self.mapped();
        ensure!(
            mapped.is_empty() || failed.contains(&"WHvUnmapGpaRange"),
            "{mapped:#x?} is mapped"
        );
        let excused = failed.contains(&"WHvDeleteVirtualProcessor");
        ensure!(lock(&self.processors).is_empty() || excused, "processors are left");
        Ok(())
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
        self.set_slot(&mapping, 0)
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
        let fd = self.vm()?.create_vcpu(vp.into())?;
        let mut cpuid = self.kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        const TSC_DEADLINE: u32 = 1 << 24;
        if let Some(leaf) = cpuid.as_mut_slice().iter_mut().find(|leaf| leaf.function == 1) {
            leaf.ecx |= TSC_DEADLINE;
        }
        fd.set_cpuid2(&cpuid)?;
        lock(&self.processors).insert(vp, Arc::new(Processor::new(fd)));
        Ok(())
    }

    pub fn delete_processor(&self, vp: u32) -> Result<()> {
        let processor = lock(&self.processors).remove(&vp).context("there is no such processor")?;
        processor.stopped().map(drop)
    }

    pub fn processor(&self, vp: u32) -> Result<Arc<Processor>> {
        lock(&self.processors).get(&vp).cloned().context("there is no such processor")
    }

    pub fn all_stopped(&self) -> bool {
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
        let processor = self.processor(vp)?;
        let mut core = processor.stopped()?;
        core.retry(self)?;
        core.registers(names)
    }

    pub fn set_registers(&self, vp: u32, values: &BTreeMap<WHV_REGISTER_NAME, u128>) -> Result<()> {
        if let Some(tsc) = values.get(&WHvX64RegisterTsc) {
            let mut suspended_at = lock(&self.suspended_at);
            *suspended_at.as_mut().context("time runs on, so the TSCs would differ")? =
                (*tsc).try_into()?;
        }
        let processor = self.processor(vp)?;
        let mut core = processor.stopped()?;
        core.retry(self)?;
        if core.retire(values)? { Ok(()) } else { core.set_registers(values) }
    }

    pub fn interrupt(&self, control: &WHV_INTERRUPT_CONTROL) -> Result<()> {
        let bits = u32::try_from(control._bitfield)?;
        let kind = bits & 0xff;
        let logical = bits >> 8 & 0xf;
        let level = bits >> 12;
        ensure!(kind <= 6 && logical <= 1 && level <= 1, "bad interrupt control {bits:#x}");
        let address_lo = 0xfee0_0000 | control.Destination << 12 | logical << 2;
        let data = control.Vector | kind << 8 | level << 15;
        self.vm()?.signal_msi(kvm_msi { address_lo, data, ..Default::default() })?;
        Ok(())
    }

    fn vm(&self) -> Result<&VmFd> {
        self.vm.get().context("the partition is not set up")
    }

    fn set_slot(&self, mapping: &Mapping, size: u64) -> Result<()> {
        let region = kvm_userspace_memory_region {
            slot: mapping.slot,
            flags: if mapping.writable { 0 } else { KVM_MEM_READONLY },
            guest_phys_addr: mapping.range.start,
            memory_size: size,
            userspace_addr: mapping.host as u64,
        };
        // SAFETY: whoever maps memory keeps it until it is unmapped, which the model checks.
        Ok(unsafe { self.vm()?.set_user_memory_region(region) }?)
    }
}
