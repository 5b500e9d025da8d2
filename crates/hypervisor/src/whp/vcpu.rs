//! Running one WHP vCPU, and handling its exits.
#![expect(unsafe_code, reason = "reads the unions of an exit context")]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use ramet_snapshot::PAGE;
use windows_sys::Win32::System::Hypervisor::*;

use super::emulator::{Emulator, Instruction};
use super::lazy::Registry;
use super::partition::{Partition, Value};
use crate::{Address, Bus, Error, Exit, Kicker, Result, Vcpu};

const STARTUP_SUSPEND: Value = 1;
const MTRRS_ON_WRITE_BACK: Value = 1 << 11 | 6;
/// How often in a row one page may be brought in. The host may take it back, but not for ever.
const MAX_POPULATES: u32 = 64;

pub struct WhpVcpu {
    index: u32,
    emulator: Emulator,
    kicked: Arc<AtomicBool>,
    /// The page that the last exit had brought in, and how often in a row.
    populated: Option<(u64, u32)>,
    registry: Arc<Registry<Partition>>,
}

impl WhpVcpu {
    pub(super) fn new(registry: Arc<Registry<Partition>>, index: u32) -> Result<Self> {
        let partition = registry.mapper();
        if index > 0 {
            partition
                .set_registers(index, [(WHvRegisterInternalActivityState, STARTUP_SUSPEND)])?;
        }
        let emulator = Emulator::new(partition.api.clone())?;
        Ok(Self { index, emulator, kicked: Arc::default(), populated: None, registry })
    }

    fn run_and_handle_exits(&mut self, bus: &dyn Bus) -> Result<Exit> {
        loop {
            self.registry.check()?;
            if self.kicked.swap(false, SeqCst) {
                return Ok(Exit::Kicked);
            }
            let exit = self.registry.mapper().run(self.index)?;
            let vp = &exit.VpContext;
            let populated = self.populated.take();
            match exit.ExitReason {
                WHvRunVpExitReasonMemoryAccess => {
                    // SAFETY: the reason says which field is set.
                    let access = unsafe { &exit.Anonymous.MemoryAccess };
                    self.memory_access(bus, vp, access, populated)?;
                }
                WHvRunVpExitReasonX64IoPortAccess => {
                    // SAFETY: the reason says which field is set.
                    self.port_access(bus, vp, unsafe { &exit.Anonymous.IoPortAccess })?;
                }
                // The top of the loop finds out why, if the reason still stands. The IOAPIC keeps
                // no line raised, so it has no use for the end of an interrupt.
                WHvRunVpExitReasonCanceled | WHvRunVpExitReasonX64ApicEoi => {}
                WHvRunVpExitReasonUnrecoverableException => return Ok(Exit::TripleFault),
                other => return Err(Error::Guest(format!("WHP exit {other:#x} at {:#x}", vp.Rip))),
            }
        }
    }

    fn memory_access(
        &mut self,
        bus: &dyn Bus,
        vp: &WHV_VP_EXIT_CONTEXT,
        access: &WHV_MEMORY_ACCESS_CONTEXT,
        populated: Option<(u64, u32)>,
    ) -> Result<()> {
        // SAFETY: the union's fields are all integers.
        let info = unsafe { access.AccessInfo.AsUINT32 };
        let address = access.Gpa;
        let kind = (info & 3).cast_signed();
        let unregistered = info & 1 << 2 != 0;
        // What an address is comes from our own plan, so no fault in RAM ever reaches a device.
        if !self.registry.is_ram(address, kind == WHvMemoryAccessWrite)? {
            if kind == WHvMemoryAccessExecute {
                return Err(Error::Guest(format!("it jumped to {address:#x}, which is not RAM")));
            }
            return self.emulate(bus, vp, Instruction::Memory(access));
        }
        if unregistered {
            return self.registry.fault(address);
        }
        // The page is registered and the access is allowed, but the host has yet to supply it.
        let page = address / PAGE * PAGE;
        let before = populated.filter(|(last, _)| *last == page).map_or(0, |(_, count)| count);
        if before == MAX_POPULATES {
            return Err(Error::Guest(format!("the host does not supply its page at {page:#x}")));
        }
        self.populated = Some((page, before + 1));
        let start = Instant::now();
        self.registry.mapper().populate(std::slice::from_ref(&(page..page + PAGE)), kind)?;
        self.registry.count_first_touch(start.elapsed());
        Ok(())
    }

    fn port_access(
        &mut self,
        bus: &dyn Bus,
        vp: &WHV_VP_EXIT_CONTEXT,
        access: &WHV_X64_IO_PORT_ACCESS_CONTEXT,
    ) -> Result<()> {
        // SAFETY: the union's fields are all integers.
        let info = unsafe { access.AccessInfo.AsUINT32 };
        let write = info & 1 != 0;
        let size = (info >> 1 & 7) as usize;
        let is_string = info & 1 << 4 != 0;
        if is_string {
            return self.emulate(bus, vp, Instruction::Port(access));
        }
        // The exit says all there is to a plain `in` or `out`, which saves the emulator's calls.
        let port = Address::Port(access.PortNumber);
        let mut rax = access.Rax.to_le_bytes();
        if write {
            bus.write(port, &rax[..size]);
        } else {
            bus.read(port, &mut rax[..size]);
            if size == 4 {
                rax[4..].fill(0);
            }
        }
        let next = vp.Rip.wrapping_add((vp._bitfield & 0xf).into());
        let registers = [(WHvX64RegisterRax, u64::from_le_bytes(rax)), (WHvX64RegisterRip, next)];
        let registers = registers.map(|(name, value)| (name, value.into()));
        self.registry.mapper().set_registers(self.index, registers)
    }

    fn emulate(
        &mut self,
        bus: &dyn Bus,
        vp: &WHV_VP_EXIT_CONTEXT,
        what: Instruction,
    ) -> Result<()> {
        self.emulator.complete(&self.registry, self.index, bus, vp, what)
    }
}

impl Vcpu for WhpVcpu {
    fn enter_pvh(&mut self, entry: u32, start_info: u32) -> Result<()> {
        let segment = |selector: Value, limit: u32, attributes: Value| {
            attributes << 112 | selector << 96 | Value::from(limit) << 64
        };
        let data = [
            WHvX64RegisterDs,
            WHvX64RegisterEs,
            WHvX64RegisterFs,
            WHvX64RegisterGs,
            WHvX64RegisterSs,
        ];
        let data = data.map(|name| (name, segment(0x10, u32::MAX, 0xc093)));
        let others = [
            (WHvX64RegisterCs, segment(0x08, u32::MAX, 0xc09b)),
            (WHvX64RegisterTr, segment(0x18, 0x67, 0x008b)),
            // Protection, and the bit that always reads as set.
            (WHvX64RegisterCr0, 0x11),
            (WHvX64RegisterCr4, 0),
            (WHvX64RegisterRip, entry.into()),
            (WHvX64RegisterRbx, start_info.into()),
            (WHvX64RegisterRflags, 2),
            (WHvX64RegisterMsrMtrrDefType, MTRRS_ON_WRITE_BACK),
        ];
        self.registry.mapper().set_registers(self.index, data.into_iter().chain(others))
    }

    /// Reading shares the snapshot's pages, where writing would copy them.
    fn pre_fault(&mut self, addresses: &[Range<u64>]) {
        // A registration that fails has ended the VM, which the next run reports.
        if let Ok(pages) = self.registry.register_ahead(addresses)
            && !pages.is_empty()
        {
            // What the host does not bring in now, it does at the first touch.
            _ = self.registry.mapper().populate(&pages, WHvMemoryAccessRead);
        }
    }

    fn run(&mut self, bus: &dyn Bus) -> Result<Exit> {
        self.run_and_handle_exits(bus).map_err(|error| self.registry.end(error))
    }

    fn kicker(&self) -> Kicker {
        // A kicker that is kept around must not put off teardown.
        let registry = Arc::downgrade(&self.registry);
        let index = self.index;
        let kicked = self.kicked.clone();
        Box::new(move || {
            kicked.store(true, SeqCst);
            if let Some(registry) = registry.upgrade()
                && let Err(error) = registry.mapper().cancel(index)
            {
                registry.end(error);
            }
        })
    }
}
