//! CPU 0's loop: reads commands and answers them.

use core::sync::atomic::Ordering::SeqCst;

use crate::board::Board;
use crate::console::{Console, print, print_error};
use crate::cpu::{self, Cpu};
use crate::shared::command::Command;
use crate::{apic, page, paging, ring0, sse, team};

struct Shell {
    board: Board,
    cpu: Cpu,
    /// The next number to print, while counting.
    count: Option<u64>,
}

pub fn run(board: Board) -> ! {
    let mut console = Console::open();
    let mut shell = Shell { board, cpu: Cpu::new(0), count: None };
    print("probe ready", []);
    loop {
        while let Some(line) = console.poll() {
            match Command::parse(line) {
                Ok(command) => shell.answer(command),
                Err(reason) => print_error(reason, []),
            }
        }
        if let Some(number) = &mut shell.count {
            print("count", [*number]);
            *number += 1;
        }
        if !shell.cpu.step() && shell.count.is_none() {
            ring0::wait(0);
        }
    }
}

impl Shell {
    fn answer(&mut self, command: Command) {
        match command {
            Command::Ping => ok([]),
            Command::Info => ok([self.board.cpus as u64, self.board.pages]),
            Command::Deadline => ok([apic::has_deadline_timer().into()]),
            Command::Fill(..) | Command::Timers(_) | Command::Scribble(_) | Command::Burn => {
                team::run(&mut self.cpu, command);
                ok([]);
            }
            Command::Check(..) | Command::Sum(_) => ok([team::run(&mut self.cpu, command)]),
            Command::Poke(page, seed) => {
                page::fill(page, seed);
                ok([]);
            }
            Command::Peek(page) => ok(page::seed(page)),
            Command::Work(work) => ok([page::work(work)]),
            Command::Map(page) => {
                paging::map_window(page);
                ok([]);
            }
            Command::Window => ok([paging::read_window()]),
            Command::Ticks => ok(cpu::TICKS[..self.board.cpus].iter().map(|n| n.load(SeqCst))),
            Command::Count => {
                self.count = Some(0);
                ok([]);
            }
            Command::Sse(seed) => {
                sse::watch(seed);
                ok([]);
            }
            Command::Status => ok([
                &cpu::BURNED,
                &cpu::SCRIBBLED,
                &cpu::SCRIBBLE_ERRORS,
                &cpu::TSC_REVERSALS,
                &cpu::TSC_SKEW,
                &sse::CHECKS,
                &sse::ERRORS,
            ]
            .map(|counter| counter.load(SeqCst))),
            Command::Stop => {
                self.count = None;
                team::run(&mut self.cpu, command);
                ok([]);
            }
            Command::Off => ring0::power_off(),
        }
    }
}

fn ok(numbers: impl IntoIterator<Item = u64>) {
    print("ok", numbers);
}
