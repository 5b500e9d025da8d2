//! Lets CPU 0 run one command on every CPU and wait for them all.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use crate::cpu::Cpu;
use crate::shared::command::Command;
use crate::{apic, ring0};

struct Job(UnsafeCell<Command>);

// SAFETY: CPU 0 writes the job only while `PENDING` is 0, and the others read it only between a
// change of `ROUND` and their decrement of `PENDING`.
unsafe impl Sync for Job {}

static JOB: Job = Job(UnsafeCell::new(Command::Ping));
static ROUND: AtomicU64 = AtomicU64::new(0);
static PENDING: AtomicUsize = AtomicUsize::new(0);
static TOTAL: AtomicU64 = AtomicU64::new(0);
static SIZE: AtomicUsize = AtomicUsize::new(1);

pub fn size() -> usize {
    SIZE.load(SeqCst)
}

/// Starts the other CPUs and waits until each takes interrupts.
pub fn assemble(cpus: usize) {
    SIZE.store(cpus, SeqCst);
    PENDING.store(cpus - 1, SeqCst);
    apic::start_others(cpus);
    join();
}

/// Returns the wrapping sum of the CPUs' results.
pub fn run(leader: &mut Cpu, command: Command) -> u64 {
    // SAFETY: the last round was joined, so nothing reads the job.
    unsafe { JOB.0.get().write(command) };
    TOTAL.store(0, SeqCst);
    PENDING.store(size() - 1, SeqCst);
    ROUND.fetch_add(1, SeqCst);
    (1..size()).for_each(apic::wake);
    let own = leader.do_share(command);
    join();
    TOTAL.load(SeqCst).wrapping_add(own)
}

/// The life of every CPU but the first.
pub fn follow(id: usize) -> ! {
    let mut cpu = Cpu::new(id);
    let mut round = 0;
    report(0);
    loop {
        if ROUND.load(SeqCst) != round {
            round += 1;
            // SAFETY: CPU 0 leaves the job alone until this CPU reports.
            report(cpu.do_share(unsafe { JOB.0.get().read() }));
        }
        if !cpu.step() {
            ring0::wait(id);
        }
    }
}

fn report(result: u64) {
    TOTAL.fetch_add(result, SeqCst);
    if PENDING.fetch_sub(1, SeqCst) == 1 {
        apic::wake(0);
    }
}

fn join() {
    while PENDING.load(SeqCst) != 0 {
        ring0::wait(0);
    }
}
