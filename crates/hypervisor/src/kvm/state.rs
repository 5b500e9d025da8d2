//! The stored form of a KVM VM's CPUs. The kernel's structs are kept as their bytes.
#![expect(unsafe_code, reason = "the XSAVE area has a variable size")]

use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SIPI_VECTOR, kvm_xsave};
use ramet_snapshot::Section;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::cpuid::Leaves;
use super::{KvmVcpu, msr, refused};
use crate::{Error, Result};

const GET_XSAVE: libc::Ioctl = 0x9000_aea4;
const SET_XSAVE: libc::Ioctl = 0x5000_aea5;
const GET_XSAVE2: libc::Ioctl = 0x9000_aecf;

/// What is fixed at boot, for the VM and all its descendants.
#[derive(Debug, Serialize, Deserialize)]
pub struct Model {
    pub leaves: Leaves,
    pub tsc_khz: u32,
    pub msrs: Vec<u32>,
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
    special: ByteBuf,
    xsave: ByteBuf,
    xcrs: ByteBuf,
    debug: ByteBuf,
    events: ByteBuf,
}

pub fn save(vcpu: &KvmVcpu, msrs: &[u32]) -> Result<VcpuState> {
    let fd = &vcpu.fd;
    // The order matters. Reading the run state takes pending INITs, which change the rest. A timer
    // that fires meanwhile is seen either as a deadline, or after that in the APIC.
    Ok(VcpuState {
        run_state: bytes(fd.get_mp_state())?,
        msrs: msr::read(fd, msrs)?,
        lapic: bytes(fd.get_lapic())?,
        registers: bytes(fd.get_regs())?,
        special: bytes(fd.get_sregs())?,
        xsave: get_xsave(vcpu)?,
        xcrs: bytes(fd.get_xcrs())?,
        debug: bytes(fd.get_debug_regs())?,
        events: bytes(fd.get_vcpu_events())?,
    })
}

pub fn restore(vcpu: &KvmVcpu, state: &VcpuState, msrs: &[u32]) -> Result<()> {
    let fd = &vcpu.fd;
    // The order matters. The special registers set the APIC's mode, the APIC sets the timer's, and
    // the deadline MSR is dropped unless the timer is in deadline mode.
    fd.set_sregs(&parse(&state.special)?).map_err(refused("set the control registers"))?;
    fd.set_regs(&parse(&state.registers)?).map_err(refused("set the registers"))?;
    fd.set_xcrs(&parse(&state.xcrs)?).map_err(refused("set XCR0"))?;
    set_xsave(vcpu, &state.xsave)?;
    fd.set_debug_regs(&parse(&state.debug)?).map_err(refused("set the debug registers"))?;
    fd.set_lapic(&parse(&state.lapic)?).map_err(refused("set the local APIC"))?;
    msr::write(fd, msrs, &state.msrs)?;
    let mut events: kvm_bindings::kvm_vcpu_events = parse(&state.events)?;
    events.flags |= KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SIPI_VECTOR;
    fd.set_vcpu_events(&events).map_err(refused("set pending events"))?;
    fd.set_mp_state(parse(&state.run_state)?).map_err(refused("set the run state"))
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

/// A buffer of the size that this host reads and writes.
fn xsave_buffer(vcpu: &KvmVcpu) -> Vec<u8> {
    vec![0; vcpu.xsave_size.max(size_of::<kvm_xsave>())]
}

fn get_xsave(vcpu: &KvmVcpu) -> Result<ByteBuf> {
    let mut area = xsave_buffer(vcpu);
    let request = if vcpu.xsave_size == 0 { GET_XSAVE } else { GET_XSAVE2 };
    xsave_call(vcpu, request, &mut area).map(|()| area.into())
}

fn set_xsave(vcpu: &KvmVcpu, saved: &[u8]) -> Result<()> {
    let mut area = xsave_buffer(vcpu);
    let room = area.get_mut(..saved.len()).filter(|_| saved.len() >= size_of::<kvm_xsave>());
    let room = room.ok_or_else(|| Error::State("its XSAVE area has the wrong size".into()))?;
    room.copy_from_slice(saved);
    xsave_call(vcpu, SET_XSAVE, &mut area)
}

fn xsave_call(vcpu: &KvmVcpu, request: libc::Ioctl, area: &mut [u8]) -> Result<()> {
    // SAFETY: `area` comes from `xsave_buffer`, so it is as large as KVM said that it must be.
    match unsafe { libc::ioctl(vcpu.fd.as_raw_fd(), request, area.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(refused("move the FPU's state")(kvm_ioctls::Error::last())),
    }
}
