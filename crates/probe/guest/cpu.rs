//! One CPU's share of a command, and what it does in the background between commands.

use core::hint::black_box;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::ring0::{self, MAX_CPUS};
use crate::shared::command::{Command, Pages};
use crate::shared::pattern::mix;
use crate::{apic, page, team};

pub static TICKS: [AtomicU64; MAX_CPUS] = [const { AtomicU64::new(0) }; MAX_CPUS];
pub static TSC_REVERSALS: AtomicU64 = AtomicU64::new(0);
pub static TSC_SKEW: AtomicU64 = AtomicU64::new(0);
pub static BURNED: AtomicU64 = AtomicU64::new(0);
pub static SCRIBBLED: AtomicU64 = AtomicU64::new(0);
pub static SCRIBBLE_ERRORS: AtomicU64 = AtomicU64::new(0);

static LATEST_TSC: AtomicU64 = AtomicU64::new(0);

pub struct Cpu {
    id: usize,
    burning: bool,
    period: Option<u64>,
    last_tsc: u64,
    scribbler: Option<Scribbler>,
}

impl Cpu {
    pub fn new(id: usize) -> Self {
        Self { id, burning: false, period: None, last_tsc: 0, scribbler: None }
    }

    /// Does this CPU's part of a command that all of them run.
    pub fn do_share(&mut self, command: Command) -> u64 {
        // Neighbouring pages go to different CPUs, so that they fault side by side.
        let id = self.id as u64;
        let share = |Pages { first, count }| (first + id..first + count).step_by(team::size());
        match command {
            Command::Fill(pages, seed) => share(pages).for_each(|page| page::fill(page, seed)),
            Command::Check(pages, seed) => {
                return share(pages).filter(|&page| !page::holds(page, seed)).count() as u64;
            }
            Command::Sum(pages) => {
                return share(pages).map(page::checksum).fold(0, u64::wrapping_add);
            }
            Command::Timers(cycles) => {
                self.period = Some(cycles);
                self.sleep(cycles);
            }
            Command::Scribble(pages) => self.scribbler = Scribbler::new(id, pages),
            Command::Burn => self.burning = true,
            Command::Stop => (self.burning, self.period, self.scribbler) = (false, None, None),
            _ => unreachable!(),
        }
        0
    }

    /// Does a little background work, and says whether there is more to do without an interrupt.
    pub fn step(&mut self) -> bool {
        // Only an expiry arms the timer again, so one lost interrupt stops the ticks for good.
        if let Some(cycles) = self.period
            && ring0::local(self.id).expired.swap(false, SeqCst)
        {
            TICKS[self.id].fetch_add(1, SeqCst);
            self.sleep(cycles);
        }
        if let Some(scribbler) = &mut self.scribbler {
            scribbler.step();
        }
        if self.burning {
            black_box((0..4096).fold(black_box(1), |value, _| mix(value)));
            BURNED.fetch_add(1, SeqCst);
        }
        self.burning || self.scribbler.is_some()
    }

    fn sleep(&mut self, cycles: u64) {
        let seen_elsewhere = LATEST_TSC.load(SeqCst);
        let now = apic::arm_timer(cycles);
        TSC_REVERSALS.fetch_add((now < self.last_tsc).into(), SeqCst);
        TSC_SKEW.fetch_max(seen_elsewhere.saturating_sub(now), SeqCst);
        LATEST_TSC.store(now, SeqCst);
        self.last_tsc = now;
    }
}

/// Rewrites its pages in laps, first checking that each still holds what the last lap wrote.
struct Scribbler {
    first: u64,
    end: u64,
    stride: u64,
    next: u64,
    lap: u64,
}

impl Scribbler {
    /// CPU 0 stays free for commands, unless it is alone.
    fn new(cpu: u64, pages: Pages) -> Option<Self> {
        let (rank, stride) = match team::size() as u64 {
            1 => (0, 1),
            cpus => (cpu.checked_sub(1)?, cpus - 1),
        };
        let (first, end) = (pages.first + rank, pages.first + pages.count);
        (first < end).then_some(Self { first, end, stride, next: first, lap: 1 })
    }

    fn step(&mut self) {
        if self.lap > 1 && !page::holds(self.next, self.lap - 1) {
            SCRIBBLE_ERRORS.fetch_add(1, SeqCst);
        }
        page::fill(self.next, self.lap);
        SCRIBBLED.fetch_add(1, SeqCst);
        self.next += self.stride;
        if self.next >= self.end {
            (self.next, self.lap) = (self.first, self.lap + 1);
        }
    }
}
