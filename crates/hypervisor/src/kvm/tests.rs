//! Saved state, on this machine's KVM.

use kvm_bindings::kvm_sregs;
use ramet_memory::Layout;
use zerocopy::{FromBytes, IntoBytes};

use super::*;
use crate::{Vcpu, WithVcpus};

fn kvm() -> Kvm {
    let device = std::fs::File::options().read(true).write(true).open("/dev/kvm").unwrap();
    Kvm::new(device.into(), false)
}

fn try_vm(saved: Option<&Sections>) -> Result<WithVcpus<KvmVm>> {
    let ram = Arc::new(Ram::blank(Layout::plain(64 << 20)).unwrap());
    kvm().create_vm(ram, 2, saved)
}

fn vm(saved: Option<&Sections>) -> WithVcpus<KvmVm> {
    try_vm(saved).unwrap()
}

fn save((vm, vcpus): &mut WithVcpus<KvmVm>) -> Sections {
    let mut saved = Sections::default();
    vm.save(&mut vcpus.iter_mut().collect::<Vec<_>>(), &mut saved).unwrap();
    saved
}

fn restore(saved: &Sections) -> Result<WithVcpus<KvmVm>> {
    let (vm, mut vcpus) = try_vm(Some(saved))?;
    vm.restore(&mut vcpus.iter_mut().collect::<Vec<_>>(), saved)?;
    Ok((vm, vcpus))
}

#[test]
fn save_restore_save_gives_equal_state_and_one_tsc_offset() {
    const MTRR_BASE: u32 = 0x200;
    let mut booted = vm(None);
    booted.1[0].enter_pvh(0x10_0000, 0x6000).unwrap();
    msr::write(&booted.1[1].fd, &[MTRR_BASE], &[0xc000_0000]).unwrap();
    let first = save(&mut booted);
    let mut restored = restore(&first).unwrap();
    assert_eq!(msr::read(&restored.1[1].fd, &[MTRR_BASE]).unwrap(), [0xc000_0000]);
    assert_eq!(
        save(&mut restored).get::<Saved>().unwrap().vcpus,
        first.get::<Saved>().unwrap().vcpus
    );
    assert_eq!(
        msr::tsc_offset(&restored.1[0].fd).unwrap(),
        msr::tsc_offset(&restored.1[1].fd).unwrap()
    );
}

#[test]
fn an_msr_that_the_host_refuses_fails_the_restore() {
    const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
    let mut saved = save(&mut vm(None));
    let (model, mut state): (Model, Saved) = (saved.get().unwrap(), saved.get().unwrap());
    state.vcpus[1].msrs[model.msrs.iter().position(|index| *index == MTRR_DEFAULT_TYPE).unwrap()] =
        u64::MAX;
    saved.put(&state);
    assert!(restore(&saved).unwrap_err().to_string().contains("refuses MSR 0x2ff"));
}

#[test]
fn asynchronous_page_faults_are_hidden() {
    let leaves = vm(None).0.model.leaves.for_vcpu(0, 1).unwrap();
    let paravirtual = leaves.as_slice().iter().find(|leaf| leaf.function == 0x4000_0001).unwrap();
    assert_eq!(paravirtual.eax & (1 << 4 | 1 << 10 | 1 << 14), 0);
}

#[test]
fn control_registers_that_turn_on_nested_virtualization_are_refused() {
    let sound = save(&mut vm(None));
    check_sections(&sound).unwrap();
    let svm: fn(&mut kvm_sregs) = |special| special.efer |= 1 << 12;
    let vmx: fn(&mut kvm_sregs) = |special| special.cr4 |= 1 << 13;
    for edit in [svm, vmx] {
        let mut state: Saved = sound.get().unwrap();
        let mut special = kvm_sregs::read_from_bytes(&state.vcpus[1].special).unwrap();
        edit(&mut special);
        state.vcpus[1].special.copy_from_slice(special.as_bytes());
        let mut edited = sound.clone();
        edited.put(&state);
        for refusal in [restore(&edited).unwrap_err(), check_sections(&edited).unwrap_err()] {
            assert!(refusal.to_string().contains("nested virtualization"), "{refusal}");
        }
    }
}

#[test]
fn an_msr_that_ramet_does_not_save_is_never_written() {
    const WALL_CLOCK: u32 = 0x4b56_4d00;
    let mut saved = save(&mut vm(None));
    let mut model: Model = saved.get().unwrap();
    model.msrs[0] = WALL_CLOCK;
    saved.put(&model);
    assert!(restore(&saved).unwrap_err().to_string().contains("MSR 0x4b564d00"));
}

#[test]
fn a_booted_guest_runs_on_its_own_host_in_every_model() {
    let host = kvm().host_cpu().unwrap();
    for model in [CpuModel::Host, CpuModel::Baseline] {
        let ram = Arc::new(Ram::blank(Layout::plain(64 << 20)).unwrap());
        let saved = save(&mut kvm().with_cpu_model(model).create_vm(ram, 2, None).unwrap());
        assert_eq!(saved.get::<Model>().unwrap().leaves.platform(), host.platform(model));
        assert_eq!(host.lacks(&host.platform(model), &saved).unwrap(), [""; 0]);
        restore(&saved).unwrap();
    }
}

#[test]
fn the_msrs_of_hidden_features_are_left_out_of_a_restore_and_of_later_saves() {
    const ASYNC_PAGE_FAULTS: u32 = 0x4b56_4d02;
    const SHADOW_STACK_POINTER: u32 = 0x6a4;
    const INTEL_COUNTER: u32 = 0xc1;
    let hidden = [ASYNC_PAGE_FAULTS, SHADOW_STACK_POINTER, INTEL_COUNTER];
    let mut saved = save(&mut vm(None));
    let (mut model, mut state): (Model, Saved) = (saved.get().unwrap(), saved.get().unwrap());
    let usable = model.msrs.clone();
    assert!(hidden.iter().all(|index| !usable.contains(index)));
    // As the first release saved them, with values that KVM would refuse.
    model.msrs.splice(..0, hidden);
    for vcpu in &mut state.vcpus {
        vcpu.msrs.splice(..0, [u64::MAX; 3]);
    }
    saved.put(&model);
    saved.put(&state);
    let host = kvm().host_cpu().unwrap();
    assert_eq!(host.lacks(&host.platform(CpuModel::Host), &saved).unwrap(), [""; 0]);
    assert_eq!(save(&mut restore(&saved).unwrap()).get::<Model>().unwrap().msrs, usable);
}

#[test]
fn every_vcpu_boots_with_the_msrs_that_firmware_sets() {
    const MISC_ENABLE: u32 = 0x1a0;
    const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
    for vcpu in vm(None).1 {
        let values = msr::read(&vcpu.fd, &[MISC_ENABLE, MTRR_DEFAULT_TYPE]).unwrap();
        assert_eq!((values[0] & 1, values[1]), (1, 0x806));
    }
}

#[test]
fn a_guest_is_shown_the_hosts_brand_string() {
    let brand = std::arch::x86_64::__cpuid(0x8000_0002);
    let shown = vm(None).0.model.leaves.get(0x8000_0002, 0);
    assert!(brand.eax != 0 && shown == [brand.eax, brand.ebx, brand.ecx, brand.edx]);
}
