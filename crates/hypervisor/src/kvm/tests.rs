//! Saved state, on this machine's KVM.

use ramet_memory::Layout;

use super::*;
use crate::{Vcpu, WithVcpus};

fn vm(saved: Option<&Sections>) -> WithVcpus<KvmVm> {
    let device = std::fs::File::options().read(true).write(true).open("/dev/kvm").unwrap();
    let ram = Arc::new(Ram::blank(Layout::plain(64 << 20)).unwrap());
    Kvm::new(device.into(), false).create_vm(ram, 2, saved, &Default::default()).unwrap()
}

fn save((vm, vcpus): &mut WithVcpus<KvmVm>) -> Sections {
    let mut saved = Sections::default();
    vm.save(&mut vcpus.iter_mut().collect::<Vec<_>>(), &mut saved).unwrap();
    saved
}

fn restore(saved: &Sections) -> Result<WithVcpus<KvmVm>> {
    let (vm, mut vcpus) = vm(Some(saved));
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
