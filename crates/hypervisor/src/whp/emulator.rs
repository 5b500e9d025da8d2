//! Completes device accesses with Windows' instruction emulator, and answers its callbacks.
#![expect(unsafe_code, reason = "C callbacks, with a context pointer")]

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use ramet_snapshot::PAGE;
use vm_memory::{Bytes, GuestAddress};
use windows_sys::Win32::Foundation::{E_FAIL, S_OK};
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

use super::api::Api;
use super::call::{check, narrow};
use super::lazy::Registry;
use super::partition::{Partition, Value};
use crate::{Address, Bus, Error, Result};

const SUCCESSFUL: u32 = 1;
const WRITE: u8 = 1;
/// Five levels of page table, and the page itself.
const MAX_PAGES_IN_A_WALK: usize = 6;

static CALLBACKS: WHV_EMULATOR_CALLBACKS = WHV_EMULATOR_CALLBACKS {
    Size: 48,
    Reserved: 0,
    WHvEmulatorIoPortCallback: Some(on_port),
    WHvEmulatorMemoryCallback: Some(on_memory),
    WHvEmulatorGetVirtualProcessorRegisters: Some(on_get_registers),
    WHvEmulatorSetVirtualProcessorRegisters: Some(on_set_registers),
    WHvEmulatorTranslateGvaPage: Some(on_translate),
};

/// One vCPU's emulator: an instance serves one thread at a time.
pub struct Emulator {
    api: Arc<dyn Api>,
    handle: *mut c_void,
}

// SAFETY: the instance belongs to no thread, and is used only through `&mut self`.
unsafe impl Send for Emulator {}

pub enum Instruction<'a> {
    Memory(&'a WHV_MEMORY_ACCESS_CONTEXT),
    Port(&'a WHV_X64_IO_PORT_ACCESS_CONTEXT),
}

/// What the callbacks work on.
struct Context<'a> {
    registry: &'a Registry<Partition>,
    vp: u32,
    bus: &'a dyn Bus,
    /// The emulator only says which callback failed, so the reason is kept here.
    error: Cell<Option<Error>>,
}

impl Emulator {
    pub fn new(api: Arc<dyn Api>) -> Result<Self> {
        debug_assert_eq!(CALLBACKS.Size, narrow(size_of_val(&CALLBACKS)));
        let mut handle = std::ptr::null_mut();
        // SAFETY: the callbacks are static, and the call writes one handle.
        let result = unsafe { api.WHvEmulatorCreateEmulator(&CALLBACKS, &mut handle) };
        check("create an instruction emulator", result).map(|()| Self { api, handle })
    }

    /// Carries out the instruction that exited, and moves the vCPU past it.
    pub fn complete(
        &mut self,
        registry: &Registry<Partition>,
        vp: u32,
        bus: &dyn Bus,
        exit: &WHV_VP_EXIT_CONTEXT,
        instruction: Instruction,
    ) -> Result<()> {
        let context = Context { registry, vp, bus, error: Cell::new(None) };
        let pointer = (&raw const context).cast();
        let mut status = WHV_EMULATOR_STATUS::default();
        let Self { api, handle } = self;
        // SAFETY: `context` outlives the call, and is what the callbacks take their pointer for.
        let result = unsafe {
            match instruction {
                Instruction::Memory(access) => {
                    api.WHvEmulatorTryMmioEmulation(*handle, pointer, exit, access, &mut status)
                }
                Instruction::Port(access) => {
                    api.WHvEmulatorTryIoEmulation(*handle, pointer, exit, access, &mut status)
                }
            }
        };
        if let Some(error) = context.error.take() {
            return Err(error);
        }
        check("emulate an instruction", result)?;
        // SAFETY: the union's fields are all integers.
        match unsafe { status.AsUINT32 } {
            status if status & SUCCESSFUL != 0 => Ok(()),
            status => Err(Error::Guest(format!(
                "its instruction at {:#x} cannot be emulated (status {status:#x})",
                exit.Rip
            ))),
        }
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { self.api.WHvEmulatorDestroyEmulator(self.handle) };
    }
}

impl Context<'_> {
    fn device(&self, address: Address, direction: u8, data: &mut [u8]) {
        if direction == WRITE {
            self.bus.write(address, data)
        } else {
            self.bus.read(address, data)
        }
    }

    /// The instruction's bytes and its other operands are in RAM, which the host reaches whether
    /// or not it is registered. The emulator splits accesses at page boundaries.
    fn memory(&self, address: u64, direction: u8, data: &mut [u8]) -> Result<()> {
        if !self.registry.is_ram(address, direction == WRITE)? {
            self.device(Address::Memory(address), direction, data);
            return Ok(());
        }
        let ram = self.registry.mapper().ram.guest();
        let at = GuestAddress(address);
        let done =
            if direction == WRITE { ram.write_slice(data, at) } else { ram.read_slice(data, at) };
        done.map_err(|error| Error::Guest(error.to_string()))
    }

    /// A walk through an unregistered page table causes no exit: WHP just reports it.
    fn translate(&self, gva: u64, flags: WHV_TRANSLATE_GVA_FLAGS) -> Result<(i32, u64)> {
        let walk = || self.registry.mapper().translate(self.vp, gva, flags);
        for _ in 0..=MAX_PAGES_IN_A_WALK {
            match walk()? {
                (WHvTranslateGvaResultGpaUnmapped, missing) => self.registry.ensure(missing)?,
                outcome => return Ok(outcome),
            }
        }
        // The documentation promises an address only on success, so it may not have been the one.
        self.registry.ensure_all()?;
        walk()
    }
}

/// Runs a callback's body, and keeps its error.
///
/// # Safety
/// `context` must be the pointer that [`Emulator::complete`] passed, during that call.
unsafe fn answer(context: *const c_void, body: impl FnOnce(&Context) -> Result<()>) -> HRESULT {
    // SAFETY: the caller vouches for it.
    let context = unsafe { &*context.cast::<Context>() };
    match body(context) {
        Ok(()) => S_OK,
        Err(error) => {
            context.error.set(Some(error));
            E_FAIL
        }
    }
}

fn operand(data: &mut [u8], size: usize) -> Result<&mut [u8]> {
    data.get_mut(..size).ok_or_else(|| Error::Guest(format!("it made an access of {size} bytes")))
}

unsafe extern "system" fn on_port(
    context: *const c_void,
    access: *mut WHV_EMULATOR_IO_ACCESS_INFO,
) -> HRESULT {
    // SAFETY: the emulator passes our context, and lends us one access.
    unsafe {
        let access = &mut *access;
        answer(context, |context| {
            let mut data = access.Data.to_le_bytes();
            let used = operand(&mut data, access.AccessSize.into())?;
            context.device(Address::Port(access.Port), access.Direction, used);
            access.Data = u32::from_le_bytes(data);
            Ok(())
        })
    }
}

unsafe extern "system" fn on_memory(
    context: *const c_void,
    access: *mut WHV_EMULATOR_MEMORY_ACCESS_INFO,
) -> HRESULT {
    // SAFETY: the emulator passes our context, and lends us one access.
    unsafe {
        let access = &mut *access;
        answer(context, |context| {
            let data = operand(&mut access.Data, access.AccessSize.into())?;
            context.memory(access.GpaAddress, access.Direction, data)
        })
    }
}

unsafe extern "system" fn on_get_registers(
    context: *const c_void,
    names: *const WHV_REGISTER_NAME,
    count: u32,
    values: *mut WHV_REGISTER_VALUE,
) -> HRESULT {
    // SAFETY: the emulator passes our context, `count` names, and room for as many values.
    unsafe {
        let names = std::slice::from_raw_parts(names, count as usize);
        answer(context, |context| {
            let read = context.registry.mapper().registers(context.vp, names)?;
            values.copy_from_nonoverlapping(read.as_ptr().cast(), read.len());
            Ok(())
        })
    }
}

unsafe extern "system" fn on_set_registers(
    context: *const c_void,
    names: *const WHV_REGISTER_NAME,
    count: u32,
    values: *const WHV_REGISTER_VALUE,
) -> HRESULT {
    // SAFETY: the emulator passes our context, and `count` names and values.
    unsafe {
        let register = |at| (names.add(at).read(), values.add(at).cast::<Value>().read_unaligned());
        let registers = (0..count as usize).map(register);
        answer(context, |context| context.registry.mapper().set_registers(context.vp, registers))
    }
}

unsafe extern "system" fn on_translate(
    context: *const c_void,
    gva: u64,
    flags: WHV_TRANSLATE_GVA_FLAGS,
    outcome: *mut WHV_TRANSLATE_GVA_RESULT_CODE,
    gpa: *mut u64,
) -> HRESULT {
    // SAFETY: the emulator passes our context, and room for the two results.
    unsafe {
        answer(context, |context| {
            let (code, address) = context.translate(gva, flags)?;
            outcome.write(code);
            gpa.write(address / PAGE * PAGE);
            Ok(())
        })
    }
}
