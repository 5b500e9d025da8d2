//! The instruction emulator. It knows two instructions, and does all through its callbacks.
//!
//! Every device access is a `mov` between memory and RAX, which the processor makes it look like.
//! The exit's instruction bytes, which the real emulator decodes, give only the access's size.

use std::ffi::c_void;

use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

use crate::exits::INSTRUCTION_LENGTH;

/// The bit of `WHV_EMULATOR_STATUS` that says how it went.
#[derive(Clone, Copy)]
pub enum Failure {
    Internal = 1,
    PortCallback,
    MemoryCallback,
    TranslateCallback,
    NotAligned,
    GetRegistersCallback,
    SetRegistersCallback,
}

type Outcome<T = ()> = Result<T, Failure>;

const NAMES: [WHV_REGISTER_NAME; 2] = [WHvX64RegisterRax, WHvX64RegisterRip];

pub fn status(outcome: Outcome) -> WHV_EMULATOR_STATUS {
    WHV_EMULATOR_STATUS { AsUINT32: 1 << outcome.map_or_else(|failure| failure as u32, |()| 0) }
}

fn or(failure: Failure, result: HRESULT) -> Outcome {
    if result == 0 { Ok(()) } else { Err(failure) }
}

pub struct Call {
    pub callbacks: WHV_EMULATOR_CALLBACKS,
    pub context: *const c_void,
}

impl Call {
    pub fn mov(&self, access: &WHV_MEMORY_ACCESS_CONTEXT) -> Outcome {
        // SAFETY: the union's fields are all integers.
        let write = unsafe { access.AccessInfo.AsUINT32 } & 3 == 1;
        let size = if access.InstructionByteCount == 0 { 8 } else { access.InstructionBytes[0] };
        self.instruction(|rax| self.memory(access.Gva, write, size, rax))
    }

    pub fn string(&self, access: &WHV_X64_IO_PORT_ACCESS_CONTEXT) -> Outcome {
        // SAFETY: the union's fields are all integers.
        let write = unsafe { access.AccessInfo.AsUINT32 } & 1 == 1;
        self.instruction(|rax| {
            for offset in 0..access.Rcx {
                if write {
                    let byte = self.memory(access.Rsi + offset, false, 1, 0)?;
                    self.port(access.PortNumber, true, byte)?;
                } else {
                    self.memory(
                        access.Rdi + offset,
                        true,
                        1,
                        self.port(access.PortNumber, false, 0)?,
                    )?;
                }
            }
            Ok(rax)
        })
    }

    /// Reads the registers, lets `body` replace RAX, and moves past the instruction.
    fn instruction(&self, body: impl FnOnce(u64) -> Outcome<u64>) -> Outcome {
        let get = self.callbacks.WHvEmulatorGetVirtualProcessorRegisters.unwrap();
        let set = self.callbacks.WHvEmulatorSetVirtualProcessorRegisters.unwrap();
        let mut values = [0_u128; 2];
        // SAFETY: there is room for both values.
        let result = unsafe { get(self.context, NAMES.as_ptr(), 2, values.as_mut_ptr().cast()) };
        or(Failure::GetRegistersCallback, result)?;
        let [rax, rip] = values;
        let values = [body(rax.try_into().unwrap())?.into(), rip + u128::from(INSTRUCTION_LENGTH)];
        // SAFETY: there is a value for each name.
        let result = unsafe { set(self.context, NAMES.as_ptr(), 2, values.as_ptr().cast()) };
        or(Failure::SetRegistersCallback, result)
    }

    fn memory(&self, gva: u64, write: bool, size: u8, value: u64) -> Outcome<u64> {
        let mut access = WHV_EMULATOR_MEMORY_ACCESS_INFO {
            GpaAddress: self.translate(gva, write)?,
            Direction: write.into(),
            AccessSize: size,
            Data: if write { value } else { 0 }.to_le_bytes(),
        };
        let callback = self.callbacks.WHvEmulatorMemoryCallback.unwrap();
        // SAFETY: the context is the caller's own.
        or(Failure::MemoryCallback, unsafe { callback(self.context, &mut access) })?;
        Ok(u64::from_le_bytes(access.Data))
    }

    fn port(&self, port: u16, write: bool, value: u64) -> Outcome<u64> {
        let direction = write.into();
        let data = value.try_into().unwrap();
        let mut access = WHV_EMULATOR_IO_ACCESS_INFO {
            Direction: direction,
            Port: port,
            AccessSize: 1,
            Data: data,
        };
        let callback = self.callbacks.WHvEmulatorIoPortCallback.unwrap();
        // SAFETY: the context is the caller's own.
        or(Failure::PortCallback, unsafe { callback(self.context, &mut access) })?;
        Ok(access.Data.into())
    }

    fn translate(&self, gva: u64, write: bool) -> Outcome<u64> {
        let flags =
            if write { WHvTranslateGvaFlagValidateWrite } else { WHvTranslateGvaFlagValidateRead };
        let callback = self.callbacks.WHvEmulatorTranslateGvaPage.unwrap();
        let mut code = 0;
        let mut page = 0;
        // SAFETY: the context is the caller's own.
        let result = unsafe { callback(self.context, gva & !0xfff, flags, &mut code, &mut page) };
        or(Failure::TranslateCallback, result)?;
        or(Failure::Internal, code)?;
        if page & 0xfff != 0 { Err(Failure::NotAligned) } else { Ok(page | gva & 0xfff) }
    }
}
