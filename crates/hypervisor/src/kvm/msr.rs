//! Model-specific registers, the TSC among them.
#![expect(unsafe_code, reason = "kvm-ioctls has no vCPU attributes on x86")]

use std::os::fd::AsRawFd;

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, Msrs, kvm_device_attr, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

use super::refused;
use crate::{Error, Result};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;
const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;

const SET_DEVICE_ATTR: libc::Ioctl = 0x4018_aee1;
const GET_DEVICE_ATTR: libc::Ioctl = 0x4018_aee2;

/// The MSRs that make up a vCPU's state on this host: those that read, and take what they read.
pub fn saveable(kvm: &kvm_ioctls::Kvm, vcpu: &VcpuFd) -> Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().map_err(refused("list its MSRs"))?;
    // KVM emulates the MTRRs, and does not list them.
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259, MTRR_DEFAULT_TYPE]).chain(0x268..0x270);
    let mut indices: Vec<_> = listed.as_slice().iter().copied().chain(mtrrs).collect();
    indices.retain(|index| match index {
        // The TSC is kept for the whole VM. Writing a wall-clock MSR is a request, not state.
        &TSC | 0x11 | 0x4b56_4d00 => false,
        // Hyper-V's, and performance counters: the guest is shown neither.
        0x4000_0000..0x4000_2000 | 0xc001_0000..0xc001_0008 | 0xc001_0200..0xc001_020c => false,
        index => read(vcpu, &[*index]).and_then(|value| write(vcpu, &[*index], &value)).is_ok(),
    });
    // The deadline arms the timer, so it goes last.
    indices.sort_by_key(|index| *index == TSC_DEADLINE);
    Ok(indices)
}

/// What firmware would have set.
pub fn set_up_for_boot(vcpu: &VcpuFd) -> Result<()> {
    let misc = read(vcpu, &[MISC_ENABLE])?[0] | FAST_STRINGS;
    write(vcpu, &[MTRR_DEFAULT_TYPE, MISC_ENABLE], &[MTRRS_ON_WRITE_BACK, misc])
}

pub fn read(vcpu: &VcpuFd, indices: &[u32]) -> Result<Vec<u64>> {
    let mut msrs = entries(indices, std::iter::repeat(0))?;
    all_done(indices, vcpu.get_msrs(&mut msrs).map_err(refused("read MSRs"))?)?;
    Ok(msrs.as_slice().iter().map(|entry| entry.data).collect())
}

pub fn write(vcpu: &VcpuFd, indices: &[u32], values: &[u64]) -> Result<()> {
    let msrs = entries(indices, values.iter().copied())?;
    all_done(indices, vcpu.set_msrs(&msrs).map_err(refused("write MSRs"))?)
}

fn entries(indices: &[u32], values: impl Iterator<Item = u64>) -> Result<Msrs> {
    let entry = |(&index, data)| kvm_msr_entry { index, data, ..Default::default() };
    let entries: Vec<_> = indices.iter().zip(values).map(entry).collect();
    Msrs::from_entries(&entries).map_err(|_| Error::State("it has too many MSRs".into()))
}

/// KVM stops at the first MSR that it refuses, and calls that success.
fn all_done(indices: &[u32], done: usize) -> Result<()> {
    let refusal = |index| Err(Error::State(format!("this host refuses MSR {index:#x}")));
    indices.get(done).map_or(Ok(()), refusal)
}

pub fn tsc(vcpu: &VcpuFd) -> Result<u64> {
    Ok(read(vcpu, &[TSC])?[0])
}

pub fn set_tsc_rate(vcpu: &VcpuFd, khz: u32) -> Result<()> {
    if vcpu.get_tsc_khz().is_ok_and(|present| present == khz) {
        return Ok(());
    }
    let refusal = |_| Error::State(format!("this host cannot run its TSC at {khz} kHz"));
    vcpu.set_tsc_khz(khz).map_err(refusal)
}

/// Gives all vCPUs one offset. KVM would take a write to the MSR that is within a second of the
/// present value for an attempt to synchronize, and ignore it.
pub fn set_tsc<'a>(mut vcpus: impl Iterator<Item = &'a VcpuFd> + Clone, value: u64) -> Result<()> {
    let first = vcpus.clone().next().expect("a VM has a vCPU");
    let mut offset = tsc_offset(first)?.wrapping_add(value.wrapping_sub(tsc(first)?));
    vcpus.try_for_each(|vcpu| offset_call(vcpu, SET_DEVICE_ATTR, &mut offset))
}

pub fn tsc_offset(vcpu: &VcpuFd) -> Result<u64> {
    let mut offset = 0;
    offset_call(vcpu, GET_DEVICE_ATTR, &mut offset).map(|()| offset)
}

fn offset_call(vcpu: &VcpuFd, request: libc::Ioctl, offset: &mut u64) -> Result<()> {
    let attribute = kvm_device_attr {
        flags: 0,
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: std::ptr::from_mut(offset).expose_provenance() as u64,
    };
    // SAFETY: KVM reads `attribute`, and reads or writes the 64 bits that it points to.
    match unsafe { libc::ioctl(vcpu.as_raw_fd(), request, &raw const attribute) } {
        0 => Ok(()),
        _ => Err(refused("move the TSC (this needs Linux 5.16)")(kvm_ioctls::Error::last())),
    }
}
