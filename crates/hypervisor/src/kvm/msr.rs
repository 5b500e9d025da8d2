//! Model-specific registers, the TSC among them.
#![expect(unsafe_code, reason = "kvm-ioctls has no vCPU attributes on x86")]

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, Msrs, kvm_device_attr, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::error::refused;
use super::ioctls::{KVM_GET_DEVICE_ATTR, KVM_SET_DEVICE_ATTR};
use crate::{Error, Result};

const TSC: u32 = 0x10;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const MTRRS_ON_WRITE_BACK: u64 = 1 << 11 | 6;
const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const FEATURE_CONTROL: u32 = 0x3a;
/// Inside and outside SMX.
const VMX_ENABLE: u64 = 1 << 1 | 1 << 2;
pub const EFER: u32 = 0xc000_0080;
const SVM_ENABLE: u64 = 1 << 12;

/// Those of `indices` that this vCPU reads, and that take what they read.
pub fn saveable(mut indices: Vec<u32>, vcpu: &VcpuFd) -> Vec<u32> {
    indices.retain(|&index| {
        read(vcpu, &[index]).and_then(|value| write(vcpu, &[index], &value)).is_ok()
    });
    indices
}

/// The most that KVM lets a guest be shown in an MSR that describes features.
pub fn supported_value(kvm: &kvm_ioctls::Kvm, index: u32) -> Result<u64> {
    let mut msrs = entries(&[index], std::iter::once(0))?;
    let found = kvm.get_msrs(&mut msrs).map_err(refused("read the CPU's features"))?;
    Ok(msrs.as_slice()[..found].first().map_or(0, |entry| entry.data))
}

/// Refuses values that no guest of Ramet's could have written, and KVM would take from the host.
pub fn check_values(indices: &[u32], values: &[u64]) -> Result<()> {
    if indices.len() != values.len() {
        return Err(Error::State("it does not have one value for each MSR".into()));
    }
    for (&index, value) in indices.iter().zip(values) {
        let nesting = match index {
            FEATURE_CONTROL => VMX_ENABLE,
            EFER => SVM_ENABLE,
            _ => 0,
        };
        if value & nesting != 0 {
            let what = format!("nested virtualization turned on in MSR {index:#x}");
            return Err(Error::NotOffered(what));
        }
    }
    Ok(())
}

/// What firmware would have set, on every vCPU.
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
    match indices.get(done) {
        Some(index) => Err(Error::State(format!("this host refuses MSR {index:#x}"))),
        None => Ok(()),
    }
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
    let present_offset = tsc_offset(first)?;
    let change = value.wrapping_sub(tsc(first)?);
    let mut offset = present_offset.wrapping_add(change);
    vcpus.try_for_each(|vcpu| offset_call(vcpu, KVM_SET_DEVICE_ATTR(), &mut offset))
}

pub fn tsc_offset(vcpu: &VcpuFd) -> Result<u64> {
    let mut offset = 0;
    offset_call(vcpu, KVM_GET_DEVICE_ATTR(), &mut offset)?;
    Ok(offset)
}

fn offset_call(vcpu: &VcpuFd, request: libc::c_ulong, offset: &mut u64) -> Result<()> {
    let attribute = kvm_device_attr {
        flags: 0,
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: std::ptr::from_mut(offset).expose_provenance() as u64,
    };
    // SAFETY: KVM reads `attribute`, and reads or writes the 64 bits that it points to.
    match unsafe { ioctl_with_ref(vcpu, request, &attribute) } {
        0 => Ok(()),
        _ => Err(refused("move the TSC")(kvm_ioctls::Error::last())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_value_turns_on_nested_virtualization() {
        for (index, value, passes) in [
            (FEATURE_CONTROL, 0b001, true),
            (FEATURE_CONTROL, 0b011, false),
            (FEATURE_CONTROL, 0b101, false),
            (EFER, 0xd01, true),
            (EFER, 0xd01 | SVM_ENABLE, false),
            (MISC_ENABLE, u64::MAX, true),
        ] {
            assert_eq!(check_values(&[index], &[value]).is_ok(), passes, "{index:#x}: {value:#x}");
        }
        assert!(check_values(&[MISC_ENABLE, EFER], &[0]).is_err());
    }
}
