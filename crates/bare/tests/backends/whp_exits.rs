//! What only the model can be made to do: exits from a script, and hosts that lack something.

use ramet_hypervisor::whp::Whp;
use ramet_hypervisor::whp::lazy::{CHUNK, LOW_PREFIX, Registration};
use ramet_hypervisor::{Address, Error, Exit, Result, Vcpu};
use ramet_whp_model::exits;
use vm_memory::{Bytes, GuestAddress};
use windows_sys::Win32::System::Hypervisor::*;

use crate::guest::{Empty, FILLED, RAM, READ_ONLY, Warm, boot, restore};
use crate::spy::{Spy, with_whp};
use crate::{eventually, options};

const DEVICE: u64 = 0xfec0_0010;

/// Runs the vCPU through these exits, and then a triple fault.
fn play(whp: &Spy, vm: &mut Empty, script: &[WHV_RUN_VP_EXIT_CONTEXT]) -> Result<()> {
    let end = exits::plain(WHvRunVpExitReasonUnrecoverableException);
    whp.inner.state().script = script.iter().copied().chain([end]).collect();
    vm.vcpu.run(&vm.bus).map(|exit| assert_eq!(exit, Exit::TripleFault))
}

fn with_lazy_vm(test: impl FnOnce(&Spy, &mut Empty)) {
    with_whp(|whp| {
        let hypervisor = whp.hypervisor();
        let saved = Empty::new(&hypervisor, None).unwrap().save().unwrap();
        test(whp, &mut Empty::new(&hypervisor, Some(&saved)).unwrap());
    });
}

fn register(whp: &Spy, name: WHV_REGISTER_NAME) -> u128 {
    whp.inner.newest().registers(0, &[name]).unwrap()[0]
}

fn chunks_mapped(whp: &Spy) -> Vec<u64> {
    let lazy = whp.inner.newest().mapped().into_iter().filter(|range| range.start >= LOW_PREFIX);
    lazy.map(|range| range.start / CHUNK).collect()
}

#[test]
fn port_input_replaces_only_as_much_of_rax_as_the_processor_would() {
    with_lazy_vm(|whp, vm| {
        for (size, rax) in
            [(1, 0x1122_3344_5566_77ee), (2, 0x1122_3344_5566_eeee), (4, 0xeeee_eeee)]
        {
            let mut exit = exits::port(0x60, false, size, 0x1122_3344_5566_7788);
            exit.VpContext.Rip = 0x1000;
            play(whp, vm, &[exit]).unwrap();
            assert_eq!(register(whp, WHvX64RegisterRax), rax);
            assert_eq!(register(whp, WHvX64RegisterRip), 0x1002);
        }
        play(whp, vm, &[exits::port(0x61, true, 2, 0xaa_bbcc)]).unwrap();
        assert_eq!(vm.bus.0.take(), [(Address::Port(0x61), vec![0xcc, 0xbb])]);
    });
}

#[test]
fn string_instructions_reach_unregistered_ram_and_respect_read_only_ram() {
    with_lazy_vm(|whp, vm| {
        let across = 5 * CHUNK - 1;
        vm.ram.guest().write_slice(b"hi", GuestAddress(across)).unwrap();
        play(whp, vm, &[exits::string(9, true, across, 2), exits::string(9, false, across, 2)])
            .unwrap();
        assert_eq!(vm.bus.0.take(), [b"h", b"i"].map(|byte| (Address::Port(9), byte.to_vec())));
        assert_eq!(vm.ram.guest().read_obj::<u16>(GuestAddress(across)).unwrap(), 0xeeee);
        assert!(chunks_mapped(whp).is_empty());

        let refusal = play(whp, vm, &[exits::string(9, false, READ_ONLY, 1)]);
        assert!(matches!(refusal, Err(Error::ReadOnly(READ_ONLY))));
        assert_eq!(vm.ram.guest().read_obj::<u8>(GuestAddress(READ_ONLY)).unwrap(), 0);
    });
}

#[test]
fn emulation_registers_the_page_tables_that_its_walk_meets() {
    with_lazy_vm(|whp, vm| {
        whp.inner.state().page_tables =
            [9, 3, 7, 5, 11].map(|chunk| chunk * CHUNK + 0x3000).to_vec();
        play(whp, vm, &[exits::memory(DEVICE, WHvMemoryAccessRead, true)]).unwrap();
        assert_eq!(chunks_mapped(whp), [9, 3, 7, 5, 11]);
        assert_eq!(register(whp, WHvX64RegisterRax), 0xeeee_eeee_eeee_eeee);
    });
}

#[test]
fn a_walk_that_does_not_say_where_it_failed_registers_everything() {
    with_lazy_vm(|whp, vm| {
        whp.inner.state().page_tables = vec![9 * CHUNK];
        whp.inner.state().walks_hide_address = true;
        play(whp, vm, &[exits::memory(DEVICE, WHvMemoryAccessWrite, true)]).unwrap();
        assert_eq!(chunks_mapped(whp), Vec::from_iter(1..RAM / CHUNK));
        assert_eq!(vm.bus.0.take(), [(Address::Memory(DEVICE), vec![0; 8])]);
    });
}

#[test]
fn a_page_table_outside_ram_ends_the_vm() {
    with_lazy_vm(|whp, vm| {
        whp.inner.state().page_tables = vec![RAM];
        let error =
            play(whp, vm, &[exits::memory(DEVICE, WHvMemoryAccessWrite, true)]).unwrap_err();
        assert!(error.to_string().contains("cannot be emulated"), "{error}");
        assert_eq!(vm.bus.0.take(), []);
    });
}

#[test]
fn a_fetch_registers_ram_and_is_never_emulated() {
    with_lazy_vm(|whp, vm| {
        play(whp, vm, &[exits::memory(3 * CHUNK, WHvMemoryAccessExecute, true)]).unwrap();
        assert_eq!(chunks_mapped(whp), [3]);
        let error =
            play(whp, vm, &[exits::memory(DEVICE, WHvMemoryAccessExecute, true)]).unwrap_err();
        assert!(error.to_string().contains("not RAM"), "{error}");
        assert_eq!(whp.count("WHvEmulatorTryMmioEmulation"), 0);
    });
}

#[test]
fn a_page_that_the_host_has_not_supplied_is_populated_and_not_registered_again() {
    with_lazy_vm(|whp, vm| {
        let absent = exits::memory(0x5000, WHvMemoryAccessWrite, false);
        play(whp, vm, &[absent; 3]).unwrap();
        assert_eq!((whp.count("WHvAdviseGpaRange"), chunks_mapped(whp)), (3, vec![]));
        let at = |offset: u64| exits::memory(0x5000 + offset, WHvMemoryAccessWrite, false);
        let all_over_it: Vec<_> = (0..1000).map(at).collect();
        let error = play(whp, vm, &all_over_it).unwrap_err();
        assert!(error.to_string().contains("does not supply its page at 0x5000"), "{error}");
    });
}

#[test]
fn a_fault_that_keeps_coming_back_ends_the_vm_for_good() {
    with_lazy_vm(|whp, vm| {
        let faults = [3, 4].map(|chunk| exits::memory(chunk * CHUNK, WHvMemoryAccessRead, true));
        let error = play(whp, vm, &faults.repeat(500)).unwrap_err().to_string();
        assert!(error.contains("keeps faulting at 0x600000"), "{error}");
        assert_eq!(chunks_mapped(whp), [3, 4]);
        assert_eq!(play(whp, vm, &[]).unwrap_err().to_string(), error);
        assert_eq!(vm.save().unwrap_err().to_string(), error);
    });
}

#[test]
fn an_exit_that_was_not_asked_for_is_an_error_that_names_it() {
    with_lazy_vm(|whp, vm| {
        let harmless = [WHvRunVpExitReasonCanceled, WHvRunVpExitReasonX64ApicEoi];
        play(whp, vm, &harmless.map(exits::plain)).unwrap();
        let error = play(whp, vm, &[exits::plain(WHvRunVpExitReasonInvalidVpRegisterValue)]);
        assert!(error.unwrap_err().to_string().contains("WHP exit 0x5"));
    });
}

#[test]
fn a_kick_before_the_run_ends_that_run_only() {
    with_lazy_vm(|whp, vm| {
        vm.vcpu.kicker()();
        assert_eq!(vm.vcpu.run(&vm.bus).unwrap(), Exit::Kicked);
        play(whp, vm, &[]).unwrap();
    });
}

#[test]
fn restoring_and_saving_again_gives_the_same_state() {
    with_whp(|whp| {
        let mut booted = Empty::new(&whp.hypervisor(), None).unwrap();
        booted.vcpu.enter_pvh(0x10_0000, 0x6000).unwrap();
        let names =
            [WHvX64RegisterDr3, WHvX64RegisterLstar, WHvX64RegisterTscAux, WHvX64RegisterXss];
        whp.inner.newest().set_registers(0, &names.into_iter().zip(1..).collect()).unwrap();
        let saved = booted.save().unwrap();
        drop(booted);
        let mut restored = Empty::new(&whp.hypervisor(), Some(&saved)).unwrap();
        assert_eq!(names.map(|name| register(whp, name)), [1, 2, 3, 4]);
        assert_eq!(restored.save().unwrap(), saved);
    });
}

#[test]
fn a_halted_vcpu_wakes_for_an_interrupt_that_was_saved_with_it() {
    with_whp(|whp| {
        let hypervisor = whp.hypervisor();
        let warm = Warm::new(&hypervisor);
        let mut probe = restore(&hypervisor, &warm.snapshot, 0);
        eventually("the guest halted", || {
            probe.stream().machine.pause();
            let halted = register(whp, WHvRegisterInternalActivityState) == 2;
            if !halted {
                probe.stream().machine.resume();
            }
            halted
        });
        probe.send(ramet_probe::Command::Ping).unwrap();
        let snapshot = warm.save(&mut probe);
        drop(probe);
        let mut probe = restore(&hypervisor, &snapshot, 0);
        assert_eq!(register(whp, WHvRegisterInternalActivityState), 0);
        assert!(probe.receive().unwrap().is_empty());
    });
}

#[test]
fn a_host_without_whp_is_told_the_fix() {
    for (code, fix) in [
        (WHvCapabilityCodeHypervisorPresent, "Enable-WindowsOptionalFeature"),
        (WHvCapabilityCodeFeatures, "needs Windows 11"),
    ] {
        let refusal = with_whp(|whp| {
            whp.inner.state().capabilities.insert(code, 0);
            Whp::new(whp.clone()).err().unwrap().to_string()
        });
        assert!(refusal.contains(fix), "{refusal}");
    }
}

#[test]
fn a_snapshot_keeps_its_tsc_rate_and_is_refused_by_a_lesser_cpu() {
    with_whp(|whp| {
        let saved = Empty::new(&whp.hypervisor(), None).unwrap().save().unwrap();

        whp.inner
            .state()
            .capabilities
            .insert(WHvCapabilityCodeProcessorClockFrequency, 2_000_000_000);
        let restored = Empty::new(&whp.hypervisor(), Some(&saved)).unwrap();
        let rate = whp.inner.newest().property(WHvPartitionPropertyCodeProcessorClockFrequency);
        assert_eq!(rate, Some(3_000_000_000_u64));
        drop(restored);

        whp.inner.state().capabilities.insert(WHvCapabilityCodeProcessorXsaveFeatures, 1);
        let refusal = Empty::new(&whp.hypervisor(), Some(&saved)).err().unwrap().to_string();
        assert!(refusal.contains("lacks WHP XSAVE features (low) bit 12"), "{refusal}");
    });
}

#[test]
fn a_tsc_rate_that_is_close_enough_is_not_scaled() {
    with_whp(|whp| {
        let saved = Empty::new(&whp.hypervisor(), None).unwrap().save().unwrap();
        let rate = WHvCapabilityCodeProcessorClockFrequency;
        whp.inner.state().capabilities.insert(rate, 3_000_600_000);
        let _restored = Empty::new(&whp.hypervisor(), Some(&saved)).unwrap();
        let scaled = whp.inner.newest().property(WHvPartitionPropertyCodeProcessorClockFrequency);
        assert_eq!(scaled, None::<u64>);
    });
}

#[test]
fn a_feature_whose_register_is_refused_is_hidden_at_boot_and_named_at_restore() {
    with_whp(|whp| {
        let with_xss = Empty::new(&whp.hypervisor(), None).unwrap().save().unwrap();
        whp.inner.state().missing_registers = vec![WHvX64RegisterXss];
        let refusal = Empty::new(&whp.hypervisor(), Some(&with_xss)).err().unwrap().to_string();
        assert!(refusal.ends_with("this host lacks the register Xss"), "{refusal}");

        let mut booted = Empty::new(&whp.hypervisor(), None).unwrap();
        let offered = whp.inner.newest().property(WHvPartitionPropertyCodeProcessorXsaveFeatures);
        assert_eq!(offered, Some(1_u64));
        booted.save().unwrap();
        whp.inner.state().missing_registers = vec![WHvX64RegisterDr7];
        let refusal = booted.save().unwrap_err().to_string();
        assert!(refusal.ends_with(&format!("register {WHvX64RegisterDr7:#x}")), "{refusal}");
    });
}

#[test]
fn probe_uses_the_deadline_timer_only_where_there_is_one() {
    for lacks in [false, true] {
        with_whp(|whp| {
            whp.inner.state().lacks_deadline_timer = lacks;
            assert_eq!(boot(&whp.hypervisor(), 1).has_deadline_timer().unwrap(), !lacks);
        });
    }
}

/// The model asks only for the page on which a chunk was first touched.
#[test]
fn a_first_touch_is_counted_unless_its_page_was_pre_faulted() {
    with_whp(|whp| {
        let warm = Warm::new(&whp.hypervisor());
        let lazy = whp.hypervisor().with_options(options(Registration::Lazy));
        let mut probe = restore(&lazy, &warm.snapshot, 0);
        let ahead = 9 * CHUNK..9 * CHUNK + 1;
        probe.stream().machine.pre_fault(std::slice::from_ref(&ahead));
        assert!(!whp.inner.newest().awaits_populating(ahead.start));
        probe.peek(FILLED.start).unwrap();
        let touches = probe.stream().machine.vm().registration().first_touches;
        assert_eq!((touches.count, touches.bytes), (1, 4096));
    });
}
