//! What the WHP back end does when WHP says no.

use std::collections::BTreeSet;
use std::sync::Arc;

use ramet_hypervisor::whp::Whp;
use ramet_hypervisor::whp::lazy::{CHUNK, Registration};
use ramet_hypervisor::{Exit, Msi, Result, Vcpu, Vm};
use ramet_vmm::machine::Stop;
use windows_sys::Win32::System::Hypervisor::*;

use crate::conformance::{FILLED, warm};
use crate::model::{Model, exits};
use crate::whp_exits::{DEVICE, Empty, Recorder};
use crate::{eventually, options};

/// A life that goes through every call that the back end makes, in a fixed order.
fn whole_life(model: &Arc<Model>) -> Result<()> {
    let hypervisor = Whp::new(model.clone())?;
    let mut booted = Empty::new(&hypervisor, None)?;
    booted.vcpu.enter_pvh(0x10_0000, 0x6000)?;
    booted.vm.interrupt(Msi { address: 0xfee0_0000, data: 0x21 })?;
    booted.vcpu.kicker()();
    assert_eq!(booted.vcpu.run(&Recorder::default())?, Exit::Kicked);
    let saved = booted.save()?;
    drop(booted);

    let mut restored = Empty::new(&hypervisor, Some(&saved))?;
    model.state().page_tables = vec![5 * CHUNK];
    let script = [
        exits::memory(3 * CHUNK, WHvMemoryAccessRead, true),
        exits::memory(3 * CHUNK, WHvMemoryAccessWrite, false),
        exits::memory(DEVICE, WHvMemoryAccessRead, true),
        exits::port(9, false, 1, 0),
        exits::string(9, true, 4 * CHUNK, 1),
    ];
    restored.play(model, &script)?;
    restored.vm.forget_translations(&mut [&mut restored.vcpu])
}

#[test]
fn whichever_call_fails_the_error_is_reported_and_all_is_released() {
    let clean = Model::new();
    whole_life(&clean).unwrap();
    clean.assert_all_released();
    let calls = clean.state().calls.clone();
    assert_eq!(BTreeSet::from_iter(&calls).len(), 23, "every function of the API is called");

    for (index, call) in calls.iter().enumerate() {
        let model = Model::new();
        model.state().fail_at = Some(index);
        match whole_life(&model) {
            Err(error) => assert!(error.to_string().contains("0x8007000e"), "{call}: {error}"),
            // Teardown has nobody to tell, and a cancellation is tried again.
            Ok(()) => {
                let quiet = ["Delete", "Destroy", "Unmap", "Cancel"];
                assert!(quiet.iter().any(|verb| call.contains(verb)), "{call} {index} was ignored");
            }
        }
        model.assert_all_released();
    }
}

#[test]
fn a_failed_registration_stops_every_vcpu_with_one_error() {
    let model = Model::new();
    let hypervisor = model.hypervisor();
    let mut probe = warm(&hypervisor)
        .restore(&hypervisor.with_options(options(Registration::Lazy)), 0)
        .unwrap();
    probe.burn().unwrap();
    let maps = model.count("WHvMapGpaRange");
    let emulated = model.count("WHvEmulatorTryMmioEmulation");
    model.state().fail_all = Some("WHvMapGpaRange");

    // Only the first vCPU faults, and nothing else would make the spinning ones stop.
    probe.peek(FILLED.start).unwrap_err();
    eventually("every vCPU stopped", || model.newest().all_stopped());
    let why = "the guest's memory cannot be registered: \
               the hypervisor cannot register memory: HRESULT 0x8007000e, at 0x200000";
    assert_eq!(probe.stream().machine.board().stopped(), Some(&Stop::Failed(why.into())));
    assert_eq!(model.count("WHvMapGpaRange"), maps + 1);
    assert_eq!(model.count("WHvEmulatorTryMmioEmulation"), emulated);
    drop(probe);
    model.assert_all_released();
}

#[test]
fn memory_is_never_freed_under_a_partition_that_could_not_be_deleted() {
    let model = Model::new();
    let mut probe =
        crate::rig::boot(&model.hypervisor(), ramet_memory::Layout::plain(64 << 20), 1).unwrap();
    let memory = Arc::downgrade(&probe.stream().ram);
    model.state().fail_all = Some("WHvDeletePartition");
    drop(probe);
    assert!(memory.upgrade().is_some());
}

#[test]
fn a_second_vm_in_one_process_is_refused_and_harms_nothing() {
    let model = Model::new();
    let hypervisor = model.hypervisor();
    let snapshot = warm(&hypervisor);
    let start = || snapshot.restore(&hypervisor.with_options(options(Registration::Lazy)), 0);
    let mut first = start().unwrap();
    let refusal = start().err().unwrap().to_string();
    assert!(refusal.contains("a second VM in one process"), "{refusal}");
    assert!(first.peek(FILLED.start).unwrap().is_some_and(|seed| seed != 0));
    drop(first);
    start().unwrap().ping().unwrap();
    model.assert_all_released();
}

#[test]
fn a_host_without_whp_is_told_the_fix() {
    for (code, fix) in [
        (WHvCapabilityCodeHypervisorPresent, "turn on the Windows feature"),
        (WHvCapabilityCodeFeatures, "needs Windows 11"),
    ] {
        let model = Model::new();
        model.state().capabilities.insert(code, 0);
        let refusal = Whp::new(model).err().unwrap().to_string();
        assert!(refusal.contains(fix), "{refusal}");
    }
}

#[test]
fn a_snapshot_keeps_its_tsc_rate_and_is_refused_by_a_lesser_cpu() {
    let model = Model::new();
    let saved = Empty::new(&model.hypervisor(), None).unwrap().save().unwrap();

    model.state().capabilities.insert(WHvCapabilityCodeProcessorClockFrequency, 2_000_000_000);
    let restored = Empty::new(&model.hypervisor(), Some(&saved)).unwrap();
    let rate = model.newest().property(WHvPartitionPropertyCodeProcessorClockFrequency);
    assert_eq!(rate, Some(3_000_000_000_u64));
    drop(restored);

    model.state().capabilities.insert(WHvCapabilityCodeProcessorXsaveFeatures, 1);
    let refusal = Empty::new(&model.hypervisor(), Some(&saved)).err().unwrap().to_string();
    assert!(refusal.contains("lacks WHP XSAVE features (low) bit 12"), "{refusal}");
    model.assert_all_released();
}
