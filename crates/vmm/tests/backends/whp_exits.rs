//! Exits that `probe` does not cause, or that KVM cannot stand in for, from a script.

use std::cell::RefCell;
use std::sync::Arc;

use ramet_hypervisor::whp::lazy::{CHUNK, LOW_PREFIX, Options, Registration};
use ramet_hypervisor::whp::{Whp, WhpVcpu, WhpVm};
use ramet_hypervisor::{Address, Bus, Error, Exit, Hypervisor, Result, Vcpu, Vm};
use ramet_memory::{Layout, Ram};
use ramet_snapshot::Sections;
use vm_memory::{Bytes, GuestAddress};
use windows_sys::Win32::System::Hypervisor::*;

use crate::model::{Model, exits};
use crate::{MIB, conformance, eventually, options};

pub const RAM: u64 = 64 * MIB;
pub const DEVICE: u64 = 0xfec0_0010;
const READ_ONLY: u64 = 40 * MIB;

/// Reads as 0xee, and keeps what is written.
#[derive(Default)]
pub struct Recorder(RefCell<Vec<(Address, Vec<u8>)>>);

impl Bus for Recorder {
    fn read(&self, _: Address, data: &mut [u8]) {
        data.fill(0xee);
    }

    fn write(&self, address: Address, data: &[u8]) {
        self.0.borrow_mut().push((address, data.to_vec()));
    }
}

/// A VM of one vCPU that has no guest.
pub struct Empty {
    pub vm: WhpVm,
    pub vcpu: WhpVcpu,
    ram: Arc<Ram>,
    bus: Recorder,
}

impl Empty {
    /// It is lazy if it is restored.
    pub fn new(hypervisor: &Whp, saved: Option<&Sections>) -> Result<Self> {
        let ram = Arc::new(Ram::blank(Layout::plain(RAM)).unwrap());
        let read_only = Vec::from_iter(Some(READ_ONLY..READ_ONLY + CHUNK));
        let options = Options { read_only, ..options(Registration::Lazy) };
        let (vm, mut vcpus) = hypervisor.with_options(options).create_vm(ram.clone(), 1, saved)?;
        let mut vcpu = vcpus.remove(0);
        saved.map_or(Ok(()), |saved| vm.restore(&mut [&mut vcpu], saved))?;
        Ok(Self { vm, vcpu, ram, bus: Recorder::default() })
    }

    pub fn save(&mut self) -> Result<Sections> {
        let mut state = Sections::default();
        self.vm.save(&mut [&mut self.vcpu], &mut state).map(|()| state)
    }

    /// Runs the vCPU through these exits, and then a triple fault.
    pub fn play(&mut self, model: &Model, script: &[WHV_RUN_VP_EXIT_CONTEXT]) -> Result<()> {
        let end = exits::plain(WHvRunVpExitReasonUnrecoverableException);
        model.state().script = script.iter().copied().chain([end]).collect();
        self.vcpu.run(&self.bus).map(|exit| assert_eq!(exit, Exit::TripleFault))
    }
}

fn with_lazy_vm(test: impl FnOnce(&Model, &mut Empty)) {
    let model = Model::new();
    let hypervisor = model.hypervisor();
    let saved = Empty::new(&hypervisor, None).unwrap().save().unwrap();
    test(&model, &mut Empty::new(&hypervisor, Some(&saved)).unwrap());
    model.assert_all_released();
}

fn register(model: &Model, name: WHV_REGISTER_NAME) -> u128 {
    model.newest().registers(0, &[name]).unwrap()[0]
}

fn chunks_mapped(model: &Model) -> Vec<u64> {
    let lazy = model.newest().mapped().into_iter().filter(|range| range.start >= LOW_PREFIX);
    lazy.map(|range| range.start / CHUNK).collect()
}

#[test]
fn port_input_replaces_only_as_much_of_rax_as_the_processor_would() {
    with_lazy_vm(|model, vm| {
        for (size, rax) in
            [(1, 0x1122_3344_5566_77ee), (2, 0x1122_3344_5566_eeee), (4, 0xeeee_eeee)]
        {
            let mut exit = exits::port(0x60, false, size, 0x1122_3344_5566_7788);
            exit.VpContext.Rip = 0x1000;
            vm.play(model, &[exit]).unwrap();
            assert_eq!(register(model, WHvX64RegisterRax), rax);
            assert_eq!(register(model, WHvX64RegisterRip), 0x1002);
        }
        vm.play(model, &[exits::port(0x61, true, 2, 0xaa_bbcc)]).unwrap();
        assert_eq!(vm.bus.0.take(), [(Address::Port(0x61), vec![0xcc, 0xbb])]);
    });
}

#[test]
fn string_instructions_reach_unregistered_ram_and_respect_read_only_ram() {
    with_lazy_vm(|model, vm| {
        let across = 5 * CHUNK - 1;
        vm.ram.guest().write_slice(b"hi", GuestAddress(across)).unwrap();
        vm.play(model, &[exits::string(9, true, across, 2), exits::string(9, false, across, 2)])
            .unwrap();
        assert_eq!(vm.bus.0.take(), [b"h", b"i"].map(|byte| (Address::Port(9), byte.to_vec())));
        assert_eq!(vm.ram.guest().read_obj::<u16>(GuestAddress(across)).unwrap(), 0xeeee);
        assert!(chunks_mapped(model).is_empty());

        let refusal = vm.play(model, &[exits::string(9, false, READ_ONLY, 1)]);
        assert!(matches!(refusal, Err(Error::ReadOnly(READ_ONLY))));
        assert_eq!(vm.ram.guest().read_obj::<u8>(GuestAddress(READ_ONLY)).unwrap(), 0);
    });
}

#[test]
fn emulation_registers_the_page_tables_that_its_walk_meets() {
    with_lazy_vm(|model, vm| {
        model.state().page_tables = [9, 3, 7, 5, 11].map(|chunk| chunk * CHUNK + 0x3000).to_vec();
        vm.play(model, &[exits::memory(DEVICE, WHvMemoryAccessRead, true)]).unwrap();
        assert_eq!(chunks_mapped(model), [9, 3, 7, 5, 11]);
        assert_eq!(register(model, WHvX64RegisterRax), 0xeeee_eeee_eeee_eeee);
    });
}

#[test]
fn a_walk_that_does_not_say_where_it_failed_registers_everything() {
    with_lazy_vm(|model, vm| {
        model.state().page_tables = vec![9 * CHUNK];
        model.state().walks_hide_address = true;
        vm.play(model, &[exits::memory(DEVICE, WHvMemoryAccessWrite, true)]).unwrap();
        assert_eq!(chunks_mapped(model), Vec::from_iter(1..RAM / CHUNK));
        assert_eq!(vm.bus.0.take(), [(Address::Memory(DEVICE), vec![0; 8])]);
    });
}

#[test]
fn a_page_table_outside_ram_ends_the_vm() {
    with_lazy_vm(|model, vm| {
        model.state().page_tables = vec![RAM];
        let error =
            vm.play(model, &[exits::memory(DEVICE, WHvMemoryAccessWrite, true)]).unwrap_err();
        assert!(error.to_string().contains("cannot be emulated"), "{error}");
        assert_eq!(vm.bus.0.take(), []);
    });
}

#[test]
fn a_fetch_registers_ram_and_is_never_emulated() {
    with_lazy_vm(|model, vm| {
        vm.play(model, &[exits::memory(3 * CHUNK, WHvMemoryAccessExecute, true)]).unwrap();
        assert_eq!(chunks_mapped(model), [3]);
        let error =
            vm.play(model, &[exits::memory(DEVICE, WHvMemoryAccessExecute, true)]).unwrap_err();
        assert!(error.to_string().contains("not RAM"), "{error}");
        assert_eq!(model.count("WHvEmulatorTryMmioEmulation"), 0);
    });
}

#[test]
fn a_page_that_the_host_has_not_supplied_is_populated_and_not_registered_again() {
    with_lazy_vm(|model, vm| {
        let absent = exits::memory(0x5000, WHvMemoryAccessWrite, false);
        vm.play(model, &[absent; 3]).unwrap();
        assert_eq!((model.count("WHvAdviseGpaRange"), chunks_mapped(model)), (3, vec![]));
        let error = vm.play(model, &[absent; 1000]).unwrap_err();
        assert!(error.to_string().contains("does not supply its page at 0x5000"), "{error}");
    });
}

#[test]
fn a_fault_that_keeps_coming_back_ends_the_vm_for_good() {
    with_lazy_vm(|model, vm| {
        let faults = [3, 4].map(|chunk| exits::memory(chunk * CHUNK, WHvMemoryAccessRead, true));
        let error = vm.play(model, &faults.repeat(500)).unwrap_err().to_string();
        assert!(error.contains("keeps faulting at 0x600000"), "{error}");
        assert_eq!(chunks_mapped(model), [3, 4]);
        assert_eq!(vm.play(model, &[]).unwrap_err().to_string(), error);
        assert_eq!(vm.save().unwrap_err().to_string(), error);
    });
}

#[test]
fn an_exit_that_was_not_asked_for_is_an_error_that_names_it() {
    with_lazy_vm(|model, vm| {
        let harmless = [WHvRunVpExitReasonCanceled, WHvRunVpExitReasonX64ApicEoi];
        vm.play(model, &harmless.map(exits::plain)).unwrap();
        let error = vm.play(model, &[exits::plain(WHvRunVpExitReasonInvalidVpRegisterValue)]);
        assert!(error.unwrap_err().to_string().contains("WHP exit 0x5"));
    });
}

#[test]
fn a_kick_before_the_run_ends_that_run_only() {
    with_lazy_vm(|model, vm| {
        vm.vcpu.kicker()();
        assert_eq!(vm.vcpu.run(&vm.bus).unwrap(), Exit::Kicked);
        vm.play(model, &[]).unwrap();
    });
}

#[test]
fn restoring_and_saving_again_gives_the_same_state() {
    let model = Model::new();
    let mut booted = Empty::new(&model.hypervisor(), None).unwrap();
    booted.vcpu.enter_pvh(0x10_0000, 0x6000).unwrap();
    let names = [WHvX64RegisterDr3, WHvX64RegisterLstar, WHvX64RegisterTscAux, WHvX64RegisterXss];
    model.newest().set_registers(0, &names.into_iter().zip(1..).collect()).unwrap();
    let saved = booted.save().unwrap();
    drop(booted);
    let mut restored = Empty::new(&model.hypervisor(), Some(&saved)).unwrap();
    assert_eq!(names.map(|name| register(&model, name)), [1, 2, 3, 4]);
    assert_eq!(restored.save().unwrap(), saved);
}

#[test]
fn a_halted_vcpu_wakes_for_an_interrupt_that_was_saved_with_it() {
    let model = Model::new();
    let hypervisor = model.hypervisor();
    let mut probe = conformance::warm(&hypervisor).restore(&hypervisor, 0).unwrap();
    eventually("the guest halted", || {
        probe.stream().machine.pause();
        let halted = register(&model, WHvRegisterInternalActivityState) == 2;
        if !halted {
            probe.stream().machine.resume();
        }
        halted
    });
    probe.send(ramet_probe::Command::Ping).unwrap();
    let snapshot = probe.stream().snapshot().unwrap();
    drop(probe);
    let mut probe = snapshot.restore(&hypervisor, 0).unwrap();
    assert_eq!(register(&model, WHvRegisterInternalActivityState), 0);
    assert!(probe.receive().unwrap().is_empty());
}
