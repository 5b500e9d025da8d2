//! A thread for each vCPU, and the shared state that pauses and resumes them.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;

use ramet_hypervisor::{Exit, Kicker, Vcpu};

use super::board::Board;
use crate::stop::Stop;

#[derive(Clone, Copy, PartialEq)]
enum Command {
    Pause,
    Run,
    Quit,
}

struct Control {
    command: Command,
    /// Threads that are not confined yet. None runs its vCPU while there is one.
    unconfined: usize,
}

impl Control {
    fn must_wait(&mut self) -> bool {
        match self.command {
            Command::Pause => true,
            Command::Run => self.unconfined > 0,
            Command::Quit => false,
        }
    }
}

struct Shared<V> {
    /// A thread holds its vCPU's lock while it runs it.
    vcpus: Vec<Mutex<V>>,
    control: Mutex<Control>,
    changed: Condvar,
}

pub struct Vcpus<V> {
    shared: Arc<Shared<V>>,
    kickers: Vec<Kicker>,
    threads: Vec<JoinHandle<()>>,
}

impl<V: Vcpu> Vcpus<V> {
    /// The threads start out waiting.
    pub fn spawn(
        vcpus: Vec<V>,
        board: &Arc<Board>,
        confine: fn() -> io::Result<()>,
    ) -> io::Result<Self> {
        let kickers: Vec<_> = vcpus.iter().map(Vcpu::kicker).collect();
        let vcpus = vcpus.into_iter().map(Mutex::new).collect();
        let control = Mutex::new(Control { command: Command::Pause, unconfined: kickers.len() });
        let shared = Arc::new(Shared { vcpus, control, changed: Condvar::new() });
        let mut this = Self { shared, kickers, threads: Vec::new() };
        for index in 0..this.kickers.len() {
            let shared = this.shared.clone();
            let board = board.clone();
            let thread = std::thread::Builder::new().name(format!("vcpu{index}"));
            this.threads.push(thread.spawn(move || match confine() {
                Ok(()) => shared.run(index, &board),
                Err(error) => board.stop(Stop::Failed(error.to_string())),
            })?);
        }
        Ok(this)
    }

    pub fn resume(&self) {
        self.send(Command::Run);
    }

    /// Stops every vCPU, and lends them to `work`. They stay stopped afterwards.
    pub fn pause<T>(&self, work: impl FnOnce(&mut [&mut V]) -> T) -> T {
        self.send(Command::Pause);
        let mut locked: Vec<_> = self.shared.vcpus.iter().map(lock).collect();
        work(&mut locked.iter_mut().map(|vcpu| &mut **vcpu).collect::<Vec<_>>())
    }
}

impl<V> Vcpus<V> {
    fn send(&self, command: Command) {
        let before = std::mem::replace(&mut lock(&self.shared.control).command, command);
        if command != Command::Pause {
            self.shared.changed.notify_all();
        }
        if before == Command::Run && command != Command::Run {
            for kick in &self.kickers {
                kick();
            }
        }
    }
}

impl<V: Vcpu> Shared<V> {
    fn run(&self, index: usize, board: &Board) {
        lock(&self.vcpus[index]).adopt_thread();
        lock(&self.control).unconfined -= 1;
        self.changed.notify_all();
        let wait = || self.changed.wait_while(lock(&self.control), Control::must_wait);
        while wait().expect("no holder panics").command == Command::Run {
            let mut vcpu = lock(&self.vcpus[index]);
            // A pause that came before we had the lock may be over its kick already.
            if lock(&self.control).command != Command::Run {
                continue;
            }
            match vcpu.run(board) {
                Ok(Exit::Kicked) => {}
                Ok(Exit::TripleFault) => return board.stop(Stop::Reset),
                Err(error) => return board.stop(Stop::Failed(error.to_string())),
            }
        }
    }
}

impl<V> Drop for Vcpus<V> {
    fn drop(&mut self) {
        self.send(Command::Quit);
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
