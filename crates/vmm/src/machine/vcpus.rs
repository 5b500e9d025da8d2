//! A thread for each vCPU, and the gate that lets them run.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;

use ramet_hypervisor::{Exit, Kicker, Vcpu};

use super::{Board, Stop};

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Wait,
    Run,
    Quit,
}

struct Gate {
    order: Order,
    /// Threads that are not confined yet. None runs its vCPU while there is one.
    unconfined: usize,
}

impl Gate {
    fn is_shut(&mut self) -> bool {
        self.order == Order::Wait || self.order == Order::Run && self.unconfined > 0
    }
}

struct Shared<V> {
    /// A thread holds its vCPU's lock while it runs it.
    vcpus: Vec<Mutex<V>>,
    gate: Mutex<Gate>,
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
        let gate = Mutex::new(Gate { order: Order::Wait, unconfined: kickers.len() });
        let shared = Arc::new(Shared { vcpus, gate, changed: Condvar::new() });
        let mut this = Self { shared, kickers, threads: Vec::new() };
        for index in 0..this.kickers.len() {
            let (shared, board) = (this.shared.clone(), board.clone());
            let thread = std::thread::Builder::new().name(format!("vcpu{index}"));
            this.threads.push(thread.spawn(move || match confine() {
                Ok(()) => shared.run(index, &board),
                Err(error) => board.stop(Stop::Failed(error.to_string())),
            })?);
        }
        Ok(this)
    }

    pub fn resume(&self) {
        self.order(Order::Run);
    }

    /// Stops every vCPU, and lends them to `work`. They stay stopped afterwards.
    pub fn pause<T>(&self, work: impl FnOnce(&mut [&mut V]) -> T) -> T {
        self.order(Order::Wait);
        let mut locked: Vec<_> = self.shared.vcpus.iter().map(lock).collect();
        work(&mut locked.iter_mut().map(|vcpu| &mut **vcpu).collect::<Vec<_>>())
    }
}

impl<V> Vcpus<V> {
    fn order(&self, order: Order) {
        let before = std::mem::replace(&mut lock(&self.shared.gate).order, order);
        if order != Order::Wait {
            self.shared.changed.notify_all();
        }
        if before == Order::Run && order != Order::Run {
            self.kickers.iter().for_each(|kick| kick());
        }
    }
}

impl<V: Vcpu> Shared<V> {
    fn run(&self, index: usize, board: &Board) {
        lock(&self.vcpus[index]).adopt_thread();
        lock(&self.gate).unconfined -= 1;
        self.changed.notify_all();
        let wait = || self.changed.wait_while(lock(&self.gate), Gate::is_shut);
        while wait().expect("no holder panics").order == Order::Run {
            let mut vcpu = lock(&self.vcpus[index]);
            // A pause that came before we had the lock may be over its kick already.
            if lock(&self.gate).order != Order::Run {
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
        self.order(Order::Quit);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
