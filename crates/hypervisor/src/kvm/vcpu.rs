//! Running one KVM vCPU, and getting it to stop.
#![expect(unsafe_code, reason = "signals a thread, and shares its `immediate_exit` flag")]

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, Once};

use kvm_bindings::{kvm_pre_fault_memory, kvm_regs, kvm_segment};
use kvm_ioctls::{VcpuExit, VcpuFd};
use ramet_memory::Ram;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::error::refused;
use super::ioctls::KVM_PRE_FAULT_MEMORY;
use super::xsave::XsaveSize;
use crate::{Address, Bus, Error, Exit, Kicker, Result, Vcpu};

const KICK_SIGNAL: i32 = libc::SIGUSR1;
const CR0_PROTECTED_MODE: u64 = 1;

thread_local! {
    /// The `immediate_exit` flag of the vCPU that this thread is running.
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(std::ptr::null_mut()) };
}

#[derive(Debug)]
pub struct KvmVcpu {
    pub(super) fd: VcpuFd,
    pub(super) xsave_size: XsaveSize,
    kick: Arc<Kick>,
    /// Keeps the memory mapped for as long as this vCPU can run.
    _ram: Arc<Ram>,
}

#[derive(Debug, Default)]
struct Kick {
    wanted: AtomicBool,
    /// Zero until the thread may be signalled.
    thread: AtomicI32,
}

impl KvmVcpu {
    pub(super) fn new(fd: VcpuFd, ram: Arc<Ram>, xsave_size: XsaveSize) -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler makes one store, through a thread-local that needs no set-up.
            unsafe { libc::signal(KICK_SIGNAL, on_kick as *const () as usize) };
        });
        Self { fd, xsave_size, kick: Arc::default(), _ram: ram }
    }

    /// Tells the guest's watchdogs that the host stopped it. Fails, harmlessly, without kvmclock.
    pub(super) fn report_pause(&self) {
        _ = self.fd.kvmclock_ctrl();
    }

    /// KVM flushes when a control register changes. The restore that follows changes it back.
    pub(super) fn flush_tlb(&self) -> Result<()> {
        let mut special = self.fd.get_sregs().map_err(refused("read the control registers"))?;
        special.cr3 ^= 1 << 12;
        self.fd.set_sregs(&special).map_err(refused("flush the TLB"))
    }

    fn run_until_stopped(&mut self, bus: &dyn Bus) -> Result<Exit> {
        loop {
            match self.fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => bus.read(Address::Port(port), data),
                Ok(VcpuExit::IoOut(port, data)) => bus.write(Address::Port(port), data),
                Ok(VcpuExit::MmioRead(address, data)) => bus.read(Address::Memory(address), data),
                Ok(VcpuExit::MmioWrite(address, data)) => bus.write(Address::Memory(address), data),
                Ok(VcpuExit::Shutdown) => return Ok(Exit::TripleFault),
                Ok(exit) => {
                    let exit = format!("{exit:?}");
                    let at = self.fd.get_regs().map_or(0, |registers| registers.rip);
                    return Err(Error::Guest(format!("{exit} at {at:#x}")));
                }
                // KVM finishes the pending access before it looks at `immediate_exit`.
                Err(error) if error.errno() == libc::EINTR => return Ok(Exit::Kicked),
                // A secondary vCPU has just been started.
                Err(error) if error.errno() == libc::EAGAIN => {}
                Err(error) => return Err(refused("run the guest")(error)),
            }
        }
    }
}

extern "C" fn on_kick(_: i32) {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: it is set only while `run` borrows the vCPU that it points into.
        unsafe { flag.write_volatile(1) };
    }
}

impl Vcpu for KvmVcpu {
    fn enter_pvh(&mut self, entry: u32, start_info: u32) -> Result<()> {
        let flat =
            kvm_segment { limit: u32::MAX, present: 1, s: 1, db: 1, g: 1, ..Default::default() };
        let data = kvm_segment { selector: 0x10, type_: 0b0011, ..flat };
        let mut special = self.fd.get_sregs().map_err(refused("read the control registers"))?;
        special.cs = kvm_segment { selector: 0x08, type_: 0b1011, ..flat };
        [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
        special.tr = kvm_segment {
            selector: 0x18,
            type_: 0b1011,
            limit: 0x67,
            present: 1,
            ..Default::default()
        };
        special.cr0 = CR0_PROTECTED_MODE;
        special.cr4 = 0;
        self.fd.set_sregs(&special).map_err(refused("set the control registers"))?;
        let registers =
            kvm_regs { rip: entry.into(), rbx: start_info.into(), rflags: 2, ..Default::default() };
        self.fd.set_regs(&registers).map_err(refused("set the registers"))
    }

    /// The first `KVM_RUN` starts a kernel thread, and fails with ENOMEM if a signal arrives
    /// meanwhile. So it is made without entering the guest, before any kick can be sent.
    fn adopt_thread(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
        _ = self.fd.run();
        self.kick.thread.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
    }

    /// It takes Linux 6.11 and two-level paging. Whatever else fails, the guest's own fault reports.
    fn pre_fault(&mut self, addresses: &[Range<u64>]) {
        for range in addresses {
            let size = range.end - range.start;
            let mut request = kvm_pre_fault_memory { gpa: range.start, size, ..Default::default() };
            // SAFETY: KVM reads and updates `request`, and nothing else of ours.
            if unsafe { ioctl_with_mut_ref(&self.fd, KVM_PRE_FAULT_MEMORY(), &mut request) } != 0 {
                return;
            }
        }
    }

    fn run(&mut self, bus: &dyn Bus) -> Result<Exit> {
        if self.kick.thread.load(SeqCst) == 0 {
            self.adopt_thread();
        }
        // A kick is seen in `wanted` if it came before this point, and by the handler if after.
        self.fd.set_kvm_immediate_exit(0);
        IMMEDIATE_EXIT.set(&raw mut self.fd.get_kvm_run().immediate_exit);
        let kicked = self.kick.wanted.swap(false, SeqCst);
        let exit = if kicked { Ok(Exit::Kicked) } else { self.run_until_stopped(bus) };
        IMMEDIATE_EXIT.set(std::ptr::null_mut());
        exit
    }

    fn kicker(&self) -> Kicker {
        let kick = self.kick.clone();
        Box::new(move || {
            kick.wanted.store(true, SeqCst);
            let thread = kick.thread.load(SeqCst);
            if thread != 0 {
                // SAFETY: this reaches only a thread of our own process, which handles the signal.
                unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, KICK_SIGNAL) };
            }
        })
    }
}
