//! What every back end must do alike, and WHP whether registration is eager or lazy.
//!
//! Each test runs `probe`. None has two VMs at once, which WHP does not allow in one process.

use std::ops::Range;

use ramet_bare::{BareVm, Snapshot};
use ramet_hypervisor::whp::Whp;
use ramet_hypervisor::whp::lazy::{CHUNK, Eager, LOW_PREFIX, Options, Registration, Report};
use ramet_hypervisor::{Hypervisor, Vm};
use ramet_memory::{GROWTH_STEP, MMIO_HOLE};
use ramet_probe::{PAGE_SIZE, address_of, expected_sum, page_at, page_bytes};
use ramet_vmm::machine::Stop;
use vm_memory::{Bytes, GuestAddress};

use crate::guest::{CHUNK_PAGES, FILLED, Guest, RAM, SEED, Warm, restore};
use crate::{eventually, options};

/// Makes a module of these tests for each back end. An attribute applies to KVM's.
macro_rules! suite {
    ($(#[$where_kvm:meta])? $module:ident: $($test:ident),* $(,)?) => {
        mod $module {
            $(#[$where_kvm])?
            #[cfg(target_os = "linux")]
            mod kvm {
                $(#[test]
                fn $test() {
                    use crate::conformance::{in_each_mode, $test};
                    in_each_mode(&ramet_bare::system_hypervisor().unwrap(), $test);
                })*
            }

            mod whp {
                $(#[test]
                fn $test() {
                    use crate::conformance::{in_each_mode, $test};
                    crate::spy::with_whp(|whp| in_each_mode(&whp.hypervisor(), $test));
                })*
            }

            #[cfg(target_os = "linux")]
            mod whp_without_a_deadline_timer {
                $(#[test]
                fn $test() {
                    use crate::conformance::{in_each_mode, $test};
                    crate::spy::with_whp(|whp| {
                        whp.inner.state().lacks_deadline_timer = true;
                        in_each_mode(&whp.hypervisor(), $test);
                    });
                })*
            }
        }
    };
}

suite![
    every_back_end:
    vcpus_that_fault_together_register_each_chunk_once,
    a_clones_writes_reach_neither_the_snapshot_nor_the_next_clone,
    added_memory_is_zero_and_private_on_both_sides_of_the_hole,
    an_expanded_clone_can_be_snapshotted_and_expanded_again,
    the_host_reaches_memory_that_the_guest_has_not_touched,
    an_access_beside_ram_goes_to_the_bus_and_registers_nothing,
    a_vm_ends_cleanly_untouched_touched_or_in_mid_fault,
    timers_and_sse_registers_survive_generations_of_snapshots,
    pausing_again_and_again_loses_no_write,
    a_rewind_forgets_an_edited_page_table,
    a_long_chain_of_layers_holds_each_generations_pages,
];

suite![
    #[cfg(false)]
    whp_only:
    a_first_access_registers_its_chunk_and_later_ones_do_not,
    a_write_to_read_only_memory_ends_the_vm_whether_or_not_it_was_read_first,
    an_unsupported_configuration_is_eager_and_says_why,
    what_is_pre_faulted_costs_nothing_after_resume,
];

/// A hypervisor, with what only WHP has: a choice of how RAM is registered.
trait BackEnd: Hypervisor + Sized {
    /// None if the back end has no such options.
    fn with_options(&self, options: Options) -> Option<Self>;

    fn registration(vm: &Self::Vm) -> Option<Report>;
}

impl BackEnd for Whp {
    fn with_options(&self, options: Options) -> Option<Self> {
        Some(Whp::with_options(self, options))
    }

    fn registration(vm: &Self::Vm) -> Option<Report> {
        Some(vm.registration())
    }
}

#[cfg(target_os = "linux")]
impl BackEnd for ramet_hypervisor::kvm::Kvm {
    fn with_options(&self, _: Options) -> Option<Self> {
        None
    }

    fn registration(_: &Self::Vm) -> Option<Report> {
        None
    }
}

struct Case<'a, H> {
    hypervisor: &'a H,
    registration: Registration,
    warm: &'a Warm,
}

fn in_each_mode<H: BackEnd>(hypervisor: &H, test: fn(&Case<H>)) {
    let warm = &Warm::new(hypervisor);
    test(&Case { hypervisor, registration: Registration::Eager, warm });
    if let Some(hypervisor) = &hypervisor.with_options(options(Registration::Lazy)) {
        println!("with lazy registration");
        test(&Case { hypervisor, registration: Registration::Lazy, warm });
    }
}

impl<H: BackEnd> Case<'_, H> {
    fn start(&self) -> Guest<H::Vm> {
        self.start_from(&self.warm.snapshot, 0)
    }

    fn start_from(&self, snapshot: &Snapshot, added: u64) -> Guest<H::Vm> {
        restore(self.hypervisor, snapshot, added)
    }

    fn is_lazy(&self) -> bool {
        self.registration == Registration::Lazy
    }

    /// Only WHP counts them.
    #[track_caller]
    fn assert_chunks_touched(&self, probe: &mut Guest<H::Vm>, chunks: u64) {
        if let Some(Report { deferred, .. }) = H::registration(probe.stream().machine.vm()) {
            let expected = if self.is_lazy() { chunks } else { 0 };
            assert_eq!((deferred.count, deferred.bytes), (expected, expected * CHUNK));
        }
    }
}

fn page(address: u64) -> u64 {
    page_at(address).unwrap()
}

fn host_read(guest: &BareVm<impl Vm>, addresses: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; usize::try_from(addresses.end - addresses.start).unwrap()];
    guest.ram.guest().read_slice(&mut bytes, GuestAddress(addresses.start)).unwrap();
    bytes
}

fn a_first_access_registers_its_chunk_and_later_ones_do_not(case: &Case<Whp>) {
    let mut probe = case.start();
    probe.ping().unwrap();
    let before_resume = probe.stream().machine.vm().registration().before_resume;
    assert_eq!(before_resume.bytes, if case.is_lazy() { LOW_PREFIX } else { RAM });
    case.assert_chunks_touched(&mut probe, 0);
    for page in [5, 5, CHUNK_PAGES - 1] {
        assert_eq!(probe.peek(page).unwrap(), Some(SEED));
        case.assert_chunks_touched(&mut probe, 1);
    }
    probe.poke(CHUNK_PAGES, 9).unwrap();
    assert_eq!(probe.peek(CHUNK_PAGES).unwrap(), Some(9));
    case.assert_chunks_touched(&mut probe, 2);
}

fn vcpus_that_fault_together_register_each_chunk_once(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    assert_eq!(probe.check(FILLED, SEED).unwrap(), 0);
    case.assert_chunks_touched(&mut probe, 16);
    let blank = FILLED.end..FILLED.end + 8 * CHUNK_PAGES;
    probe.fill(blank.clone(), 3).unwrap();
    assert_eq!(probe.check(blank, 3).unwrap(), 0);
    case.assert_chunks_touched(&mut probe, 24);
}

fn a_clones_writes_reach_neither_the_snapshot_nor_the_next_clone(case: &Case<impl BackEnd>) {
    let all = 0..page(RAM);
    let written = 700..FILLED.end + 700;
    let saved = |page| if FILLED.contains(&page) { SEED } else { 0 };
    let mut first = case.start();
    first.fill(written.clone(), 9).unwrap();
    let own = all.clone().map(|page| (page, if written.contains(&page) { 9 } else { saved(page) }));
    assert_eq!(first.sum(all.clone()).unwrap(), expected_sum(own));
    drop(first);
    let pristine = expected_sum(all.clone().map(|page| (page, saved(page))));
    assert_eq!(case.start().sum(all).unwrap(), pristine);
}

fn added_memory_is_zero_and_private_on_both_sides_of_the_hole(case: &Case<impl BackEnd>) {
    let around = page(MMIO_HOLE.end) - CHUNK_PAGES..page(MMIO_HOLE.end) + CHUNK_PAGES;
    for seed in [1, 2] {
        let mut probe = case.start_from(&case.warm.snapshot, 32 * GROWTH_STEP);
        assert_eq!(probe.check(around.clone(), 0).unwrap(), 0);
        probe.fill(around.clone(), seed).unwrap();
        assert_eq!(probe.check(around.clone(), seed).unwrap(), 0);
        case.assert_chunks_touched(&mut probe, 2);
        assert_eq!(probe.peek(0).unwrap(), Some(SEED));
    }
}

fn an_expanded_clone_can_be_snapshotted_and_expanded_again(case: &Case<impl BackEnd>) {
    let first_step = page(GROWTH_STEP);
    let second_step = page(2 * GROWTH_STEP);
    let mut probe = case.start_from(&case.warm.snapshot, GROWTH_STEP);
    probe.poke(first_step + 3, 4).unwrap();
    probe.poke(1, 0).unwrap();
    let child = case.warm.save(&mut probe);
    drop(probe);
    let mut probe = case.start_from(&child, GROWTH_STEP);
    let seeds = [0, 1, first_step + 3, second_step].map(|page| probe.peek(page).unwrap());
    assert_eq!(seeds, [SEED, 0, 4, 0].map(Some));
    assert_eq!(probe.check(FILLED, SEED).unwrap(), 1);
}

fn the_host_reaches_memory_that_the_guest_has_not_touched(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    let page = 3 * CHUNK_PAGES;
    let address = address_of(page);
    assert_eq!(host_read(probe.stream(), address..address + PAGE_SIZE), page_bytes(page, SEED));
    probe.stream().ram.guest().write_slice(&page_bytes(page, 8), GuestAddress(address)).unwrap();
    case.assert_chunks_touched(&mut probe, 0);
    assert_eq!(probe.peek(page).unwrap(), Some(8));
}

fn a_write_to_read_only_memory_ends_the_vm_whether_or_not_it_was_read_first(case: &Case<Whp>) {
    let protected = address_of(100)..address_of(101);
    for read_first in [false, true] {
        let options = Options { read_only: vec![protected.clone()], ..options(case.registration) };
        let mut probe = restore(&case.hypervisor.with_options(options), &case.warm.snapshot, 0);
        for neighbour in [99, 101] {
            probe.poke(neighbour, 9).unwrap();
        }
        if read_first {
            assert_eq!(probe.peek(100).unwrap(), Some(SEED));
        }
        probe.poke(100, 9).unwrap_err();
        let why = format!("the guest wrote to read-only memory at {:#x}", protected.start);
        assert_eq!(probe.stream().machine.board().stopped(), Some(&Stop::Failed(why)));
        assert_eq!(host_read(probe.stream(), protected.clone()), page_bytes(100, SEED));
    }
}

fn an_access_beside_ram_goes_to_the_bus_and_registers_nothing(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    probe.poke(page(RAM), 9).unwrap();
    probe.map_window(page(RAM)).unwrap();
    assert_eq!(probe.read_window().unwrap(), u64::MAX, "no device answers there");
    case.assert_chunks_touched(&mut probe, 0);
}

fn a_vm_ends_cleanly_untouched_touched_or_in_mid_fault(case: &Case<impl BackEnd>) {
    let memory = |mut probe: Guest<_>| std::sync::Arc::downgrade(&probe.stream().ram);
    assert!(memory(case.start()).upgrade().is_none());
    for _ in 0..5 {
        let mut probe = case.start();
        assert_eq!(probe.peek(FILLED.end - 1).unwrap(), Some(SEED));
        probe.scribble(0..page(RAM)).unwrap();
        assert!(memory(probe).upgrade().is_none());
    }
}

fn timers_and_sse_registers_survive_generations_of_snapshots(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    probe.watch_sse(5).unwrap();
    probe.timers(2_000_000).unwrap();
    for _ in 0..5 {
        let snapshot = case.warm.save(&mut probe);
        drop(probe);
        probe = case.start_from(&snapshot, 0);
        let before = probe.ticks().unwrap();
        eventually("every vCPU's timer fired twice more", || {
            probe.ticks().unwrap().iter().zip(&before).all(|(now, before)| *now > before + 1)
        });
    }
    let status = probe.status().unwrap();
    assert!(status.sse_checks > 0);
    assert_eq!((status.sse_errors, status.tsc_reversals), (0, 0));
}

fn pausing_again_and_again_loses_no_write(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    probe.scribble(FILLED).unwrap();
    for _ in 0..200 {
        probe.stream().machine.pause();
        probe.stream().machine.resume();
        std::thread::yield_now();
    }
    eventually("the writers had checked their pages", || {
        probe.status().unwrap().scribbled > 4 * FILLED.end
    });
    assert_eq!(probe.status().unwrap().scribble_errors, 0);
}

fn a_rewind_forgets_an_edited_page_table(case: &Case<impl BackEnd>) {
    let mut probe = case.start();
    let low = host_read(probe.stream(), 0..LOW_PREFIX);
    for _ in 0..3 {
        assert_eq!(probe.read_window().unwrap(), SEED);
        probe.map_window(FILLED.end).unwrap();
        assert_eq!(probe.read_window().unwrap(), 0);
        let guest = probe.stream();
        guest.machine.pause();
        guest.ram.guest().write_slice(&low, GuestAddress(0)).unwrap();
        guest.machine.rewind(case.warm.snapshot.state()).unwrap();
    }
}

fn an_unsupported_configuration_is_eager_and_says_why(case: &Case<Whp>) {
    let options = Options { prefaulted: true, ..options(case.registration) };
    let mut probe = restore(&case.hypervisor.with_options(options), &case.warm.snapshot, 0);
    assert_eq!(probe.check(FILLED, SEED).unwrap(), 0);
    let why = match case.registration {
        Registration::Eager => None,
        Registration::Lazy => Some(Eager::Prefaulted),
    };
    let report = probe.stream().machine.vm().registration();
    assert_eq!((report.registration, report.fallback), (Registration::Eager, why));
    assert_eq!((report.before_resume.bytes, report.deferred.count), (RAM, 0));
}

fn what_is_pre_faulted_costs_nothing_after_resume(case: &Case<Whp>) {
    let mut probe = case.start();
    let across_two_chunks = address_of(CHUNK_PAGES - 1) + 1..address_of(CHUNK_PAGES) + 1;
    probe.stream().machine.pre_fault(&[across_two_chunks, RAM..u64::MAX, 9..9]);
    let before_resume = probe.stream().machine.vm().registration().before_resume;
    assert_eq!(before_resume.bytes, if case.is_lazy() { LOW_PREFIX + 2 * CHUNK } else { RAM });
    assert_eq!(probe.check(CHUNK_PAGES - 1..CHUNK_PAGES + 1, SEED).unwrap(), 0);
    case.assert_chunks_touched(&mut probe, 0);
}

/// Each run is long enough to be mapped, and none starts on a multiple of 64 KiB.
fn a_long_chain_of_layers_holds_each_generations_pages(case: &Case<impl BackEnd>) {
    let run = |generation: u64| generation * 400 + 3..generation * 400 + 130;
    let mut snapshot = case.warm.snapshot.clone();
    for generation in 1..=10 {
        let mut probe = case.start_from(&snapshot, 0);
        probe.fill(run(generation), 100 + generation).unwrap();
        snapshot = case.warm.save(&mut probe);
    }
    let seed = |page| (1..=10).find(|at| run(*at).contains(&page)).map_or(SEED, |at| 100 + at);
    let expected = expected_sum(FILLED.map(|page| (page, seed(page))));
    assert_eq!(case.start_from(&snapshot, 0).sum(FILLED).unwrap(), expected);
}
