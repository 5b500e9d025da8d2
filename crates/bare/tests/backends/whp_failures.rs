//! What the WHP back end does when WHP says no. The failures are put in front of any WHP.

use std::sync::Arc;

use ramet_bare::BareVm;
use ramet_hypervisor::whp::lazy::{Options, Registration};
use ramet_hypervisor::whp::{Whp, WhpVm};
use ramet_hypervisor::{Address, Bus, Exit, Kicker, Msi, Result, Vcpu, Vm};
use ramet_probe::address_of;
use ramet_vmm::machine::Stop;
use vm_memory::{Bytes, GuestAddress};

use crate::guest::{Empty, FILLED, Guest, Warm, boot, restore};
use crate::spy::{Spy, with_whp};
use crate::{eventually, options};

const ENTRY: u32 = 0x10_0000;
const LAST_PORT: u16 = 10;
/// 32-bit code that makes each kind of exit.
const CODE: &[&[u8]] = &[
    &[0x90, 0x90],                   // nop; nop
    &[0xa1, 0x00, 0x00, 0x60, 0x00], // mov eax, [0x600000], which is not registered
    &[0xa1, 0x10, 0x00, 0xc0, 0xfe], // mov eax, [0xfec00010], which is a device
    &[0xe4, 0x09],                   // in al, 9
    &[0xbe, 0x00, 0x00, 0x80, 0x00], // mov esi, 0x800000
    &[0x66, 0xba, 0x09, 0x00],       // mov dx, 9
    &[0x6e],                         // outsb
    &[0xe6, 0x0a],                   // out LAST_PORT, al
    &[0xeb, 0xfe],                   // jmp to itself
];

struct StopAtLastPort(Kicker);

impl Bus for StopAtLastPort {
    fn read(&self, _: Address, _: &mut [u8]) {}

    fn write(&self, address: Address, _: &[u8]) {
        if address == Address::Port(LAST_PORT) {
            self.0();
        }
    }
}

/// A life that goes through every call that the back end makes.
fn whole_life(whp: &Arc<Spy>) -> Result<()> {
    let hypervisor = Whp::new(whp.clone())?;
    let mut booted = Empty::new(&hypervisor, None)?;
    booted.vcpu.enter_pvh(ENTRY, 0x6000)?;
    booted.vm.interrupt(Msi { address: 0xfee0_0000, data: 0x21 })?;
    booted.vcpu.kicker()();
    assert_eq!(booted.vcpu.run(&booted.bus)?, Exit::Kicked);
    let saved = booted.save()?;
    drop(booted);

    let mut restored = Empty::new(&hypervisor, Some(&saved))?;
    restored.ram.guest().write_slice(&CODE.concat(), GuestAddress(ENTRY.into())).unwrap();
    // KVM shows the model no string instruction. This one takes the place of the two `nop`s.
    #[cfg(target_os = "linux")]
    whp.inner.state().script.push_back(ramet_whp_model::exits::string(9, true, 0x80_0000, 1));
    let bus = StopAtLastPort(restored.vcpu.kicker());
    assert_eq!(restored.vcpu.run(&bus)?, Exit::Kicked);
    restored.vm.forget_translations(&mut [&mut restored.vcpu])
}

#[cfg(target_os = "linux")]
#[test]
fn the_whole_life_calls_every_function() {
    with_whp(|whp| {
        whole_life(whp).unwrap();
        assert_eq!(std::collections::BTreeSet::from_iter(&whp.record().calls).len(), 23);
    });
}

#[test]
fn whichever_call_fails_the_error_is_reported_and_all_is_released() {
    for index in 0.. {
        let (outcome, failed) = with_whp(|whp| {
            whp.record().fail_at = Some(index);
            (whole_life(whp), whp.record().failed.first().copied())
        });
        match (outcome, failed) {
            // The life has fewer calls than that.
            (outcome, None) => return outcome.unwrap(),
            (Err(error), Some(call)) => {
                assert!(error.to_string().contains("0x8007000e"), "{call}: {error}");
            }
            // Teardown has nobody to tell, and a cancellation is tried again.
            (Ok(()), Some(call)) => {
                let quiet = ["Delete", "Destroy", "Unmap", "Cancel"];
                assert!(quiet.iter().any(|verb| call.contains(verb)), "{call} {index} was ignored");
            }
        }
    }
}

/// Runs `test` on a lazy clone whose vCPUs all spin, and expects it to stop them all, for `why`.
fn assert_stops_every_vcpu(why: &str, test: impl FnOnce(&Spy, &mut Guest<WhpVm>)) {
    with_whp(|whp| {
        let warm = Warm::new(&whp.hypervisor());
        let read_only = Vec::from_iter(Some(address_of(FILLED.end)..address_of(FILLED.end + 1)));
        let options = Options { read_only, ..options(Registration::Lazy) };
        let mut probe = restore(&whp.hypervisor().with_options(options), &warm.snapshot, 0);
        probe.burn().unwrap();
        test(whp, &mut probe);
        let machine = &probe.stream().machine;
        eventually("the VM ended", || machine.board().stopped().is_some());
        eventually("every vCPU stopped", || whp.record().in_progress == 0);
        assert_eq!(machine.board().stopped(), Some(&Stop::Failed(why.into())));
        assert_eq!(machine.save().unwrap_err().to_string(), why);
    });
}

#[test]
fn a_failed_registration_stops_every_vcpu_with_one_error() {
    let why = "the guest's memory cannot be registered: \
               the hypervisor cannot register memory: HRESULT 0x8007000e, at 0x200000";
    assert_stops_every_vcpu(why, |whp, probe| {
        let maps = whp.count("WHvMapGpaRange");
        let emulated = whp.count("WHvEmulatorTryMmioEmulation");
        whp.record().fail_all = Some("WHvMapGpaRange");
        // Only the first vCPU faults, and nothing else would make the spinning ones stop.
        probe.send(ramet_probe::Command::Peek(FILLED.start)).unwrap();
        eventually("the VM ended", || probe.stream().machine.board().stopped().is_some());
        assert_eq!(whp.count("WHvMapGpaRange"), maps + 1);
        assert_eq!(whp.count("WHvEmulatorTryMmioEmulation"), emulated);
    });
}

#[test]
fn a_write_to_read_only_memory_stops_every_vcpu() {
    let why = format!("the guest wrote to read-only memory at {:#x}", address_of(FILLED.end));
    assert_stops_every_vcpu(&why, |_, probe| {
        probe.send(ramet_probe::Command::Poke(FILLED.end, 1)).unwrap();
    });
}

#[test]
fn an_interrupt_that_cannot_be_delivered_stops_every_vcpu() {
    let why = "the hypervisor cannot deliver an interrupt: HRESULT 0x8007000e";
    assert_stops_every_vcpu(why, |whp, probe| {
        whp.record().fail_all = Some("WHvRequestInterrupt");
        probe.send(ramet_probe::Command::Ping).unwrap();
    });
}

#[test]
fn a_vcpu_that_cannot_be_stopped_ends_the_vm() {
    with_whp(|whp| {
        let mut vm = Empty::new(&whp.hypervisor(), None).unwrap();
        whp.record().fail_all = Some("WHvCancelRunVirtualProcessor");
        vm.vcpu.kicker()();
        let error = vm.vcpu.run(&vm.bus).unwrap_err().to_string();
        assert_eq!(error, "the hypervisor cannot stop a vCPU: HRESULT 0x8007000e");
    });
}

#[test]
fn memory_is_never_freed_under_a_partition_that_could_not_be_deleted() {
    with_whp(|whp| {
        let mut probe = boot(&whp.hypervisor(), 1);
        let memory = Arc::downgrade(&probe.stream().ram);
        whp.record().fail_all = Some("WHvDeletePartition");
        drop(probe);
        assert!(memory.upgrade().is_some());
    });
}

#[test]
fn a_second_vm_in_one_process_is_refused_and_harms_nothing() {
    with_whp(|whp| {
        let warm = Warm::new(&whp.hypervisor());
        let lazy = whp.hypervisor().with_options(options(Registration::Lazy));
        let mut first = restore(&lazy, &warm.snapshot, 0);
        let refusal = BareVm::restore(&lazy, &warm.snapshot, None).err().unwrap().to_string();
        assert!(refusal.contains("a second VM in one process"), "{refusal}");
        assert!(first.peek(FILLED.start).unwrap().is_some_and(|seed| seed != 0));
        drop(first);
        restore(&lazy, &warm.snapshot, 0).ping().unwrap();
    });
}
