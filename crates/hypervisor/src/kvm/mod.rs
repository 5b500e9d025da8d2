//! The KVM back end, with a split irqchip: local APICs in the kernel, and the IOAPIC ours.
#![expect(unsafe_code, reason = "gives KVM the host addresses of guest RAM")]

mod cpu;
#[cfg(test)]
mod cpu_tests;
mod cpuid;
mod dirty_log;
mod error;
mod features;
mod host_cpu;
pub mod ioctls;
mod msr;
mod saved_msrs;
mod state;
#[cfg(test)]
mod tests;
mod vcpu;
mod xsave;

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvm_bindings::{
    KVM_CAP_ENFORCE_PV_FEATURE_CPUID, KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP,
    KVM_CAP_VCPU_ATTRIBUTES, KVM_MEM_LOG_DIRTY_PAGES, KVM_PMU_CAP_DISABLE, kvm_clock_data,
    kvm_enable_cap, kvm_msi, kvm_userspace_memory_region,
};
use kvm_ioctls::{VcpuFd, VmFd};
use ramet_memory::{PageSet, Ram, Span};
use ramet_snapshot::Sections;

use self::cpu::Cpu;
use self::error::refused;
pub use self::host_cpu::HostCpu;
use self::host_cpu::offered_cpu;
pub use self::state::check_sections;
use self::state::{Model, Saved, VcpuState};
pub use self::vcpu::KvmVcpu;
use self::xsave::XsaveSize;
use crate::{CpuModel, Error, Hypervisor, Msi, Platform, Result, Vm};

const IOAPIC_PINS: u64 = 24;
/// Three pages below 4 GiB that older Intel CPUs need to run real-mode code.
const TSS_ADDRESS: usize = 0xfffb_d000;

#[derive(Debug)]
pub struct Kvm {
    system: kvm_ioctls::Kvm,
    two_level_paging: bool,
    cpu_model: CpuModel,
}

impl Kvm {
    /// `device` is `/dev/kvm`. Saying that the host has no two-level paging is always safe.
    pub fn new(device: OwnedFd, two_level_paging: bool) -> Self {
        // SAFETY: we own the descriptor, and give it up.
        let system = unsafe { kvm_ioctls::Kvm::from_raw_fd(device.into_raw_fd()) };
        Self { system, two_level_paging, cpu_model: CpuModel::default() }
    }

    /// Chooses what guests boot with. One that is restored has what it was saved with.
    pub fn with_cpu_model(self, cpu_model: CpuModel) -> Self {
        Self { cpu_model, ..self }
    }

    /// Fails if this KVM is too old to restore a snapshot. It takes milliseconds, so keep the result.
    pub fn host_cpu(&self) -> Result<HostCpu> {
        // Distributions add features to old kernels, so the version would say nothing.
        if self.system.check_extension_raw(KVM_CAP_VCPU_ATTRIBUTES.into()) <= 0 {
            return Err(Error::TooOld);
        }
        let vm = self.new_vm()?;
        make_irqchip(&vm)?;
        HostCpu::read(&self.system, &vm.create_vcpu(0).map_err(refused("create a vCPU"))?)
    }

    /// Whether KVM translates guest addresses with EPT or NPT, and so keeps no copy of the guest's
    /// page tables.
    pub fn host_has_two_level_paging() -> bool {
        ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"].iter().any(|parameter| {
            let value = std::fs::read(format!("/sys/module/{parameter}")).unwrap_or_default();
            matches!(value.first(), Some(b'Y' | b'1'))
        })
    }

    fn new_vm(&self) -> Result<VmFd> {
        loop {
            match self.system.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                result => return result.map_err(refused("create a VM")),
            }
        }
    }
}

impl Hypervisor for Kvm {
    type Vm = KvmVm;

    fn platform(&self) -> Result<Platform> {
        Ok(offered_cpu(&self.system)?.narrowed_to(self.cpu_model).leaves.platform())
    }

    fn create_vm(
        &self,
        ram: Arc<Ram>,
        count: u8,
        saved: Option<&Sections>,
    ) -> Result<(KvmVm, Vec<KvmVcpu>)> {
        let fd = self.new_vm()?;
        // Memory goes first: after the irqchip, a new slot waits out an SRCU grace period.
        let slots = ram.layout().spans();
        set_slots(&fd, &ram, &slots, Slots::Add)?;
        fd.set_tss_address(TSS_ADDRESS).map_err(refused("place the TSS"))?;
        make_irqchip(&fd)?;
        dirty_log::keep_entries(&fd)?;
        // AMD has four performance counters that no CPUID bit hides, and they are not saved. Before
        // Linux 5.18, and where the host has none, there is nothing to turn off.
        _ = fd.enable_cap(&capability(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into()));

        let saved = saved.map(Sections::get::<Model>).transpose()?;
        let cpu = match &saved {
            Some(model) => {
                model.check()?;
                // Its value comes with the other MSRs.
                Cpu { leaves: model.leaves.clone(), arch_capabilities: 0 }
            }
            None => offered_cpu(&self.system)?.narrowed_to(self.cpu_model),
        };
        let xsave_size = XsaveSize::of(&fd);
        let mut vcpus = Vec::new();
        for index in 0..count {
            vcpus.push(KvmVcpu::new(new_vcpu(&fd, &cpu, index, count)?, ram.clone(), xsave_size));
        }
        let model = match saved {
            Some(model) => Model { msrs: saved_msrs::restored(&model.msrs, &cpu), ..model },
            None => set_up_for_boot(&vcpus, cpu)?,
        };
        vcpus.iter().try_for_each(|vcpu| msr::set_tsc_rate(&vcpu.fd, model.tsc_khz))?;
        let two_level_paging = self.two_level_paging;
        let logging = AtomicBool::new(false);
        Ok((KvmVm { fd, ram, slots, model, two_level_paging, logging }, vcpus))
    }
}

fn capability(cap: u32, argument: u64) -> kvm_enable_cap {
    kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() }
}

fn make_irqchip(vm: &VmFd) -> Result<()> {
    let split = capability(KVM_CAP_SPLIT_IRQCHIP, IOAPIC_PINS);
    vm.enable_cap(&split).map_err(refused("make a split irqchip"))
}

fn new_vcpu(vm: &VmFd, cpu: &Cpu, index: u8, count: u8) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(index.into()).map_err(refused("create a vCPU"))?;
    vcpu.set_cpuid2(&cpu.leaves.for_vcpu(index, count)?).map_err(refused("set the CPU model"))?;
    // A guest could otherwise use paravirtual MSRs that are hidden, and so neither saved nor rewound.
    vcpu.enable_cap(&capability(KVM_CAP_ENFORCE_PV_FEATURE_CPUID, 1))
        .map_err(refused("hide its paravirtual features"))?;
    Ok(vcpu)
}

fn set_up_for_boot(vcpus: &[KvmVcpu], cpu: Cpu) -> Result<Model> {
    let first = &vcpus[0].fd;
    let msrs = msr::saveable(saved_msrs::usable_by(&cpu), first);
    for vcpu in vcpus {
        msr::set_up_for_boot(&vcpu.fd)?;
        if msrs.contains(&saved_msrs::ARCH_CAPABILITIES) {
            msr::write(&vcpu.fd, &[saved_msrs::ARCH_CAPABILITIES], &[cpu.arch_capabilities])?;
        }
    }
    let tsc_khz = first.get_tsc_khz().map_err(refused("read the TSC's rate"))?;
    Ok(Model { leaves: cpu.leaves, tsc_khz, msrs })
}

#[derive(Debug)]
pub struct KvmVm {
    fd: VmFd,
    ram: Arc<Ram>,
    slots: Vec<Span>,
    model: Model,
    two_level_paging: bool,
    logging: AtomicBool,
}

impl Vm for KvmVm {
    type Vcpu = KvmVcpu;

    fn interrupt(&self, Msi { address, data }: Msi) -> Result<()> {
        let message = kvm_msi { address_lo: address, data, ..Default::default() };
        match self.fd.signal_msi(message) {
            // That is how KVM says that no APIC has the message's destination.
            Err(error) if error.errno() == libc::EPERM => Ok(()),
            result => result.map(drop).map_err(refused("deliver an interrupt")),
        }
    }

    fn save(&self, vcpus: &mut [&mut KvmVcpu], to: &mut Sections) -> Result<()> {
        let states = vcpus.iter().map(|vcpu| VcpuState::save(vcpu, &self.model.msrs));
        let states = states.collect::<Result<_>>()?;
        let tsc = msr::tsc(&vcpus[0].fd)?;
        let clock = self.fd.get_clock().map_err(refused("read the clock"))?.clock;
        to.put(&self.model);
        to.put(&Saved { vcpus: states, tsc, clock });
        for vcpu in vcpus {
            vcpu.report_pause();
        }
        Ok(())
    }

    fn restore(&self, vcpus: &mut [&mut KvmVcpu], from: &Sections) -> Result<()> {
        let Saved { vcpus: states, tsc, clock } = from.get()?;
        if states.len() != vcpus.len() {
            return Err(Error::State(format!(
                "it has {} vCPUs, not {}",
                states.len(),
                vcpus.len()
            )));
        }
        let Model { msrs: saved_msrs, .. } = from.get()?;
        // The TSC goes before the vCPUs' state, whose timer deadlines are measured against it.
        msr::set_tsc(vcpus.iter().map(|vcpu| &vcpu.fd), tsc)?;
        for (vcpu, state) in vcpus.iter().zip(&states) {
            state.check(&saved_msrs)?.restore(vcpu, &self.model.msrs)?;
            vcpu.report_pause();
        }
        let clock = kvm_clock_data { clock, ..Default::default() };
        self.fd.set_clock(&clock).map_err(refused("set the clock"))
    }

    fn forget_translations(&self, vcpus: &mut [&mut KvmVcpu]) -> Result<()> {
        if !self.two_level_paging {
            // Nothing less drops shadow page tables.
            set_slots(&self.fd, &self.ram, &self.slots, Slots::Remove)?;
            set_slots(&self.fd, &self.ram, &self.slots, Slots::Add)?;
        }
        vcpus.iter().try_for_each(|vcpu| vcpu.flush_tlb())
    }

    /// Under shadow paging each rewind makes the slots anew, and a log would double its faults.
    fn written_pages(&self) -> Result<Option<Vec<u64>>> {
        if self.logging.load(Ordering::Relaxed) {
            return dirty_log::read(&self.fd, &self.slots).map(Some);
        }
        if self.two_level_paging {
            set_slots(&self.fd, &self.ram, &self.slots, Slots::Log)?;
            self.logging.store(true, Ordering::Relaxed);
        }
        Ok(None)
    }

    fn forget_written(&self, pages: &PageSet) -> Result<()> {
        if !self.logging.load(Ordering::Relaxed) || pages.is_empty() {
            return Ok(());
        }
        dirty_log::clear(&self.fd, &self.slots, pages)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slots {
    Add,
    /// Starts the dirty log of those that are there.
    Log,
    Remove,
}

fn set_slots(vm: &VmFd, ram: &Ram, slots: &[Span], change: Slots) -> Result<()> {
    for (slot, span) in (0..).zip(slots) {
        let addresses = span.addresses();
        let region = kvm_userspace_memory_region {
            slot,
            flags: if change == Slots::Log { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            guest_phys_addr: addresses.start,
            memory_size: if change == Slots::Remove { 0 } else { addresses.end - addresses.start },
            userspace_addr: ram.host_address(span).addr() as u64,
        };
        // SAFETY: the VM and each vCPU hold `ram`, so it stays mapped while the guest can run.
        unsafe { vm.set_user_memory_region(region) }.map_err(refused("register memory"))?;
    }
    Ok(())
}
