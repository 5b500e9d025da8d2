//! A virtual processor, run by KVM.
//!
//! WHP exits before an instruction, and runs it again unless the caller has moved past it. KVM
//! exits in the middle of one, and must be given its data. So the access is held: the same exit
//! comes back until the caller retires it, or maps the memory. Then the model completes that one
//! access from the backing. A page walk or a fetch cannot be held like this, and `probe` makes
//! none outside the first 2 MiB.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU8};
use std::sync::{Mutex, MutexGuard, Once};

use anyhow::{Context, Result, bail, ensure};
use kvm_ioctls::{VcpuExit, VcpuFd};
use windows_sys::Win32::System::Hypervisor::*;

use super::exits::{self, INSTRUCTION_LENGTH};
use super::partition::Partition;

const CANCEL_SIGNAL: i32 = libc::SIGUSR2;
/// What RAX seems to hold above an access's data.
const UPPER_RAX: u64 = 0x5a5a_5a5a_5a5a_5a5a;

pub struct Processor {
    core: Mutex<Core>,
    cancelled: AtomicBool,
    /// The thread that is running it, or else zero.
    thread: AtomicI32,
    immediate_exit: AtomicPtr<u8>,
}

pub struct Core {
    pub fd: VcpuFd,
    /// Registers that are kept, and that `probe` does not use.
    pub inert: BTreeMap<WHV_REGISTER_NAME, u128>,
    pub held: Option<Held>,
    shut_down: bool,
}

/// An access that KVM waits for.
pub struct Held {
    target: Target,
    write: bool,
    size: usize,
    /// Where in KVM's run structure its data is.
    data: AtomicPtr<u8>,
}

#[derive(Clone, Copy)]
enum Target {
    Port(u16),
    Memory(u64),
}

impl Processor {
    pub fn new(mut fd: VcpuFd) -> Self {
        extern "C" fn ignore(_: i32) {}
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler does nothing.
            unsafe { libc::signal(CANCEL_SIGNAL, ignore as *const () as usize) };
        });
        let immediate_exit = AtomicPtr::new(&raw mut fd.get_kvm_run().immediate_exit);
        let core = Mutex::new(Core { fd, inert: BTreeMap::new(), held: None, shut_down: false });
        Self { core, cancelled: false.into(), thread: 0.into(), immediate_exit }
    }

    pub fn stopped(&self) -> Result<MutexGuard<'_, Core>> {
        self.core.try_lock().ok().context("the processor is running")
    }

    pub fn is_running(&self) -> bool {
        self.thread.load(SeqCst) != 0
    }

    pub fn run(&self, partition: &Partition) -> Result<WHV_RUN_VP_EXIT_CONTEXT> {
        let mut core = self.stopped()?;
        // SAFETY: the call has no arguments.
        self.thread.store(unsafe { libc::gettid() }, SeqCst);
        let mut next_exit = || loop {
            core.retry(partition)?;
            self.immediate_exit().store(0, SeqCst);
            if self.cancelled.swap(false, SeqCst) {
                return Ok(exits::plain(WHvRunVpExitReasonCanceled));
            }
            if core.held.is_none() {
                core.enter()?;
            }
            if core.shut_down {
                return Ok(exits::plain(WHvRunVpExitReasonUnrecoverableException));
            }
            if let Some(held) = &core.held {
                return Ok(held.exit(partition));
            }
        };
        let exit = next_exit();
        self.thread.store(0, SeqCst);
        exit
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.immediate_exit().store(1, SeqCst);
        // SAFETY: this reaches only a thread of our own process, which handles the signal.
        unsafe {
            libc::syscall(libc::SYS_tgkill, libc::getpid(), self.thread.load(SeqCst), CANCEL_SIGNAL)
        };
    }

    fn immediate_exit(&self) -> &AtomicU8 {
        // SAFETY: it points into the run structure, which lives as long as `self.core`.
        unsafe { AtomicU8::from_ptr(self.immediate_exit.load(SeqCst)) }
    }
}

impl Core {
    /// Completes the held access from the backing, if its memory has been mapped since.
    pub fn retry(&mut self, partition: &Partition) -> Result<()> {
        while let Some(held @ Held { target: Target::Memory(gpa), .. }) = &self.held
            && let Some(mapping) =
                partition.find(*gpa).filter(|found| found.writable || !held.write)
        {
            let backing = (mapping.host + usize::try_from(gpa - mapping.range.start)?) as *mut u8;
            let data = held.data.load(SeqCst);
            let (from, to) = if held.write { (data, backing) } else { (backing, data) };
            // SAFETY: KVM splits accesses at page boundaries, so both have `size` bytes.
            unsafe { to.copy_from_nonoverlapping(from, held.size) };
            self.finish()?;
        }
        Ok(())
    }

    /// Takes new values of RIP and RAX as the end of the held instruction, if there is one.
    pub fn retire(&mut self, values: &BTreeMap<WHV_REGISTER_NAME, u128>) -> Result<bool> {
        let Some(held) = &self.held else { return Ok(false) };
        let rip = values.get(&WHvX64RegisterRip).context("the instruction is half done")?;
        ensure!(*rip == INSTRUCTION_LENGTH.into(), "RIP is not just past the instruction");
        let rax =
            values.get(&WHvX64RegisterRax).map_or(Ok(held.rax()), |rax| u64::try_from(*rax))?;
        if !held.write {
            // SAFETY: KVM has room for `size` bytes, which is at most 8.
            unsafe { held.data.load(SeqCst).copy_from(rax.to_le_bytes().as_ptr(), held.size) };
        }
        self.finish().map(|()| true)
    }

    /// Lets KVM end the instruction, without going on to the next.
    fn finish(&mut self) -> Result<()> {
        self.held = None;
        self.fd.set_kvm_immediate_exit(1);
        self.enter()
    }

    fn enter(&mut self) -> Result<()> {
        let (target, write, data): (_, _, *const [u8]) = match self.fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => (Target::Port(port), false, data),
            Ok(VcpuExit::IoOut(port, data)) => (Target::Port(port), true, data),
            Ok(VcpuExit::MmioRead(gpa, data)) => (Target::Memory(gpa), false, data),
            Ok(VcpuExit::MmioWrite(gpa, data)) => (Target::Memory(gpa), true, data),
            Ok(VcpuExit::Shutdown) => {
                self.shut_down = true;
                return Ok(());
            }
            Ok(exit) => bail!("the model cannot hold {exit:?}"),
            // A signal during the first run shows as a lack of memory.
            Err(error) if [libc::EINTR, libc::EAGAIN, libc::ENOMEM].contains(&error.errno()) => {
                return Ok(());
            }
            Err(error) => bail!(error),
        };
        self.held = Some(Held {
            target,
            write,
            size: data.len(),
            data: data.cast_mut().cast::<u8>().into(),
        });
        Ok(())
    }
}

impl Held {
    /// While an access is held, it seems to be made through RAX by an instruction at address 0.
    pub fn rax(&self) -> u64 {
        let mut rax = UPPER_RAX.to_le_bytes();
        if self.write {
            // SAFETY: KVM has `size` bytes there, which is at most 8.
            unsafe { rax.as_mut_ptr().copy_from(self.data.load(SeqCst), self.size.min(8)) };
        }
        u64::from_le_bytes(rax)
    }

    fn exit(&self, partition: &Partition) -> WHV_RUN_VP_EXIT_CONTEXT {
        let size = u8::try_from(self.size).unwrap();
        match self.target {
            Target::Port(port) => exits::port(port, self.write, size.into(), self.rax()),
            Target::Memory(gpa) => {
                // If it has been mapped since KVM looked, this is a fault that lost a race.
                let denied = partition.find(gpa).is_some_and(|found| self.write && !found.writable);
                let mut exit = exits::memory(gpa, self.write.into(), !denied);
                exit.Anonymous.MemoryAccess.InstructionByteCount = 1;
                exit.Anonymous.MemoryAccess.InstructionBytes = [size; 16];
                exit
            }
        }
    }
}
