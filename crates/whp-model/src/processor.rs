//! A virtual processor, run by KVM.
//!
//! WHP exits before an instruction, and runs it again unless the caller has moved past it. KVM
//! exits in the middle of one, and must be given its data. So the access is held: the same exit
//! comes back until the caller retires it, or maps the memory. Then the model completes that one
//! access from the backing.
//!
//! A fetch from memory that is not mapped fails in KVM before the instruction starts, so it can be
//! tried again as it is. A page walk or an interrupt's delivery there becomes a fault of the
//! guest's. The model catches a walk at its first table, by looking before the vCPU enters, and
//! cannot catch the rest.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail, ensure};
use linux_raw_sys::errno::{EAGAIN, EINTR, ENOMEM};
use windows_sys::Win32::System::Hypervisor::*;

use crate::exits::{self, INSTRUCTION_LENGTH};
use crate::kvm::{Exit, General, RunPages, Special, Target, Vcpu};
use crate::linux::{self, Errno};
use crate::partition::Partition;

const PAGING: u64 = 1 << 31;
/// What RAX seems to hold above an access's data.
const UPPER_RAX: u64 = 0x5a5a_5a5a_5a5a_5a5a;

pub struct Processor {
    core: Mutex<Core>,
    cancelled: AtomicBool,
    /// The thread that is running it, or else zero.
    thread: AtomicUsize,
    run_pages: Arc<RunPages>,
}

pub struct Core {
    pub vcpu: Vcpu,
    /// Registers that are kept, and that `probe` does not use.
    pub inert: BTreeMap<WHV_REGISTER_NAME, u128>,
    pub held: Option<Held>,
    shut_down: bool,
    /// Whether KVM gave up on the instruction at RIP.
    stuck: bool,
}

/// An access that KVM waits for.
pub struct Held {
    target: Target,
    write: bool,
    size: usize,
    /// Where in KVM's run structure its data is.
    data: AtomicPtr<u8>,
}

/// Whether an access to memory that is mapped still waits for it to be populated.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    ForPopulating,
    Never,
}

impl Processor {
    pub fn new(vcpu: Vcpu) -> Self {
        let run_pages = vcpu.run.clone();
        let core =
            Core { vcpu, inert: BTreeMap::new(), held: None, shut_down: false, stuck: false };
        Self { core: Mutex::new(core), cancelled: false.into(), thread: 0.into(), run_pages }
    }

    pub fn stopped(&self) -> Result<MutexGuard<'_, Core>> {
        self.core.try_lock().ok().context("the processor is running")
    }

    pub fn is_running(&self) -> bool {
        self.thread.load(SeqCst) != 0
    }

    pub fn run(&self, partition: &Partition) -> Result<WHV_RUN_VP_EXIT_CONTEXT> {
        let mut core = self.stopped()?;
        self.thread.store(linux::thread_id(), SeqCst);
        let mut next_exit = || loop {
            core.retry(partition, Wait::ForPopulating)?;
            self.run_pages.immediate_exit().store(0, SeqCst);
            if self.cancelled.swap(false, SeqCst) {
                return Ok(exits::plain(WHvRunVpExitReasonCanceled));
            }
            if let Some(held) = &core.held {
                return Ok(held.exit(partition, false));
            }
            if let Some(table) = core.unmapped_top_table(partition)? {
                return Ok(exits::memory(table, WHvMemoryAccessRead, true));
            }
            core.enter()?;
            if core.shut_down {
                return Ok(exits::plain(WHvRunVpExitReasonUnrecoverableException));
            }
            if std::mem::take(&mut core.stuck) {
                return Ok(exits::memory(core.next_fetch()?, WHvMemoryAccessExecute, true));
            }
            if let Some(held) = &core.held {
                return Ok(held.exit(partition, true));
            }
        };
        let exit = next_exit();
        self.thread.store(0, SeqCst);
        exit
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, SeqCst);
        self.run_pages.immediate_exit().store(1, SeqCst);
        linux::interrupt(self.thread.load(SeqCst));
    }
}

impl Core {
    /// Completes the held access from the backing, if its memory has been mapped since.
    pub fn retry(&mut self, partition: &Partition, wait: Wait) -> Result<()> {
        while let Some(held @ Held { target: Target::Memory(gpa), .. }) = &self.held
            && let Some(mapping) =
                partition.find(*gpa).filter(|found| found.writable || !held.write)
            && !(wait == Wait::ForPopulating && partition.awaits_populating(*gpa))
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
        self.vcpu.run.immediate_exit().store(1, SeqCst);
        self.enter()
    }

    fn enter(&mut self) -> Result<()> {
        match self.vcpu.run() {
            Ok(Exit::Access { target, write, size, data }) => {
                self.held = Some(Held { target, write, size, data: data.into() });
            }
            Ok(Exit::Shutdown) => self.shut_down = true,
            Ok(Exit::EmulationFailure) => self.stuck = true,
            Ok(Exit::Other(reason)) => bail!("the model cannot hold KVM's exit {reason}"),
            // A signal during the first run shows as a lack of memory.
            Err(Errno(EINTR | EAGAIN | ENOMEM)) => {}
            Err(error) => bail!(error),
        }
        Ok(())
    }

    fn unmapped_top_table(&self, partition: &Partition) -> Result<Option<u64>> {
        let Special { cr0, cr3, .. } = self.vcpu.get()?;
        Ok((cr0 & PAGING != 0 && partition.find(cr3).is_none()).then_some(cr3))
    }

    fn next_fetch(&self) -> Result<u64> {
        let rip = self.vcpu.get::<General>()?.rip();
        self.vcpu.translate(rip)?.with_context(|| format!("KVM cannot go on at {rip:#x}"))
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

    /// `is_new` says that KVM has only just made the access. If its memory has been mapped since KVM
    /// looked, it is then a fault that lost a race.
    fn exit(&self, partition: &Partition, is_new: bool) -> WHV_RUN_VP_EXIT_CONTEXT {
        let size = u8::try_from(self.size).unwrap();
        match self.target {
            Target::Port(port) => exits::port(port, self.write, size.into(), self.rax()),
            Target::Memory(gpa) => {
                let unmapped = match partition.find(gpa) {
                    Some(found) => is_new && (found.writable || !self.write),
                    None => true,
                };
                let mut exit = exits::memory(gpa, self.write.into(), unmapped);
                exit.Anonymous.MemoryAccess.InstructionByteCount = 1;
                exit.Anonymous.MemoryAccess.InstructionBytes = [size; 16];
                exit
            }
        }
    }
}
