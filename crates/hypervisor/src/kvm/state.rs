//! The stored form of a KVM VM's CPUs.
//!
//! These types are version 1 of their sections, so their fields may not change. The kernel's structs
//! are kept as their bytes, which its ABI fixes, and not as a dependency would serialize them.

use kvm_bindings::{
    KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SIPI_VECTOR, kvm_debugregs,
    kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
};
use ramet_snapshot::{Section, Sections};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cpuid::Leaves;
use super::error::refused;
use super::vcpu::KvmVcpu;
use super::{msr, saved_msrs, xsave};
use crate::{Error, Result};

const CR4_VMX_ENABLE: u64 = 1 << 13;

/// What is fixed at boot, for the VM and all its descendants.
#[derive(Debug, Serialize, Deserialize)]
pub struct Model {
    pub leaves: Leaves,
    pub tsc_khz: u32,
    pub msrs: Vec<u32>,
}

impl Model {
    /// Refuses what Ramet would not have given a guest on any host.
    pub fn check(&self) -> Result<()> {
        self.leaves.check()?;
        saved_msrs::check(&self.msrs)
    }
}

impl Section for Model {
    const KIND: &'static str = "kvm-model";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    pub vcpus: Vec<VcpuState>,
    pub tsc: u64,
    /// kvmclock, in nanoseconds.
    pub clock: u64,
}

impl Section for Saved {
    const KIND: &'static str = "kvm-cpus";
    const VERSION: u32 = 1;
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct VcpuState {
    run_state: ByteBuf,
    /// The values of [`Model::msrs`].
    pub msrs: Vec<u64>,
    lapic: ByteBuf,
    registers: ByteBuf,
    pub special: ByteBuf,
    xsave: ByteBuf,
    xcrs: ByteBuf,
    debug: ByteBuf,
    events: ByteBuf,
}

/// A [`VcpuState`] that has been decoded, and found to turn on nothing that Ramet hides.
pub struct Checked<'a> {
    run_state: kvm_mp_state,
    msr_indices: &'a [u32],
    msr_values: &'a [u64],
    lapic: kvm_lapic_state,
    registers: kvm_regs,
    special: kvm_sregs,
    xsave: &'a [u8],
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    events: kvm_vcpu_events,
}

/// Decodes and checks every KVM section. It needs neither KVM nor the CPU that they were saved on.
pub fn check_sections(sections: &Sections) -> Result<()> {
    let model: Model = sections.get()?;
    model.check()?;
    for vcpu in sections.get::<Saved>()?.vcpus {
        vcpu.check(&model.msrs)?;
    }
    Ok(())
}

impl VcpuState {
    pub fn save(vcpu: &KvmVcpu, msr_indices: &[u32]) -> Result<Self> {
        let fd = &vcpu.fd;
        // The order matters. Reading the run state takes pending INITs, which change the rest. A
        // timer that fires meanwhile is seen either as a deadline, or after that in the APIC.
        Ok(Self {
            run_state: bytes(fd.get_mp_state())?,
            msrs: msr::read(fd, msr_indices)?,
            lapic: bytes(fd.get_lapic())?,
            registers: bytes(fd.get_regs())?,
            special: bytes(fd.get_sregs())?,
            xsave: xsave::get(fd, vcpu.xsave_size)?.into(),
            xcrs: bytes(fd.get_xcrs())?,
            debug: bytes(fd.get_debug_regs())?,
            events: bytes(fd.get_vcpu_events())?,
        })
    }

    pub fn check<'a>(&'a self, msr_indices: &'a [u32]) -> Result<Checked<'a>> {
        msr::check_values(msr_indices, &self.msrs)?;
        // KVM does not hold what the host writes to these registers to the guest's CPUID.
        let special: kvm_sregs = parse(&self.special)?;
        msr::check_values(&[msr::EFER], &[special.efer])?;
        if special.cr4 & CR4_VMX_ENABLE != 0 {
            return Err(Error::NotOffered("nested virtualization turned on in CR4".into()));
        }
        if self.xsave.len() < xsave::MIN_BYTES {
            return Err(xsave::wrong_size());
        }
        Ok(Checked {
            run_state: parse(&self.run_state)?,
            msr_indices,
            msr_values: &self.msrs,
            lapic: parse(&self.lapic)?,
            registers: parse(&self.registers)?,
            special,
            xsave: &self.xsave,
            xcrs: parse(&self.xcrs)?,
            debug: parse(&self.debug)?,
            events: parse(&self.events)?,
        })
    }
}

impl Checked<'_> {
    /// Of its MSRs, only `msrs` are written, in that order.
    pub fn restore(mut self, vcpu: &KvmVcpu, msrs: &[u32]) -> Result<()> {
        let fd = &vcpu.fd;
        let value_of = |index: &u32| {
            let position = self.msr_indices.iter().position(|saved| saved == index);
            let missing = || Error::State(format!("it has no MSR {index:#x}"));
            position.map(|position| self.msr_values[position]).ok_or_else(missing)
        };
        let values = msrs.iter().map(value_of).collect::<Result<Vec<_>>>()?;
        // The order matters. The special registers set the APIC's mode, the APIC sets the timer's,
        // and the deadline MSR is dropped unless the timer is in deadline mode.
        fd.set_sregs(&self.special).map_err(refused("set the control registers"))?;
        fd.set_regs(&self.registers).map_err(refused("set the registers"))?;
        fd.set_xcrs(&self.xcrs).map_err(refused("set XCR0"))?;
        xsave::set(fd, vcpu.xsave_size, self.xsave)?;
        fd.set_debug_regs(&self.debug).map_err(refused("set the debug registers"))?;
        fd.set_lapic(&self.lapic).map_err(refused("set the local APIC"))?;
        msr::write(fd, msrs, &values)?;
        self.events.flags |= KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SIPI_VECTOR;
        fd.set_vcpu_events(&self.events).map_err(refused("set pending events"))?;
        fd.set_mp_state(self.run_state).map_err(refused("set the run state"))
    }
}

fn bytes<T: IntoBytes + Immutable>(
    read: std::result::Result<T, kvm_ioctls::Error>,
) -> Result<ByteBuf> {
    Ok(ByteBuf::from(read.map_err(refused("read a vCPU's state"))?.as_bytes()))
}

fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    let wrong_size =
        |_| Error::State(format!("its {} has the wrong size", std::any::type_name::<T>()));
    T::read_from_bytes(bytes).map_err(wrong_size)
}
