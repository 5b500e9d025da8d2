//! A WHP partition, its virtual processors and its RAM, behind safe calls.
#![expect(unsafe_code, reason = "calls WHP with pointers")]

use std::ops::Range;
use std::sync::Arc;

use ramet_memory::Ram;
use windows_sys::Win32::Foundation::{
    STATUS_VID_PARTITION_ALREADY_EXISTS, WHV_E_INSUFFICIENT_BUFFER,
};
use windows_sys::Win32::System::Hypervisor::*;
use zerocopy::{Immutable, IntoBytes};

use super::api::Api;
use super::call::{check, narrow};
use super::capability::capability;
use super::lazy::{Mapper, Piece};
use crate::Result;

/// Stands for `WHV_REGISTER_VALUE`, to which windows-sys gives half the alignment that WHP needs.
pub type Value = u128;
const _: () = assert!(size_of::<WHV_REGISTER_VALUE>() == 16 && align_of::<Value>() == 16);

/// A vCPU that is not cancelled would run on, so a refusal gets more than one try.
const CANCEL_ATTEMPTS: usize = 3;
/// The bit of `WHV_EXTENDED_VM_EXITS` for an exit on a page that the host has yet to supply.
const GPA_ACCESS_FAULT_EXIT: u64 = 1 << 14;

pub struct Partition {
    pub api: Arc<dyn Api>,
    handle: WHV_PARTITION_HANDLE,
    /// How many virtual processors exist.
    processors: u32,
    pub ram: Arc<Ram>,
}

impl Partition {
    pub fn create(api: Arc<dyn Api>, ram: Arc<Ram>) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the call writes one handle.
        check("create a partition", unsafe { api.WHvCreatePartition(&mut handle) })?;
        Ok(Self { api, handle, processors: 0, ram })
    }

    pub fn set_property<T: IntoBytes + Immutable>(&self, code: i32, value: &T) -> Result<()> {
        let value = value.as_bytes().as_ptr().cast();
        let size = narrow(size_of::<T>());
        // SAFETY: the call reads `size` bytes.
        let result = unsafe { self.api.WHvSetPartitionProperty(self.handle, code, value, size) };
        check("configure a partition", result)
    }

    /// Ends configuration, and makes processors whose APIC ids are their indices.
    pub fn set_up(&mut self, count: u8) -> Result<()> {
        self.set_property(WHvPartitionPropertyCodeProcessorCount, &u32::from(count))?;
        let apic = WHvX64LocalApicEmulationModeXApic;
        self.set_property(WHvPartitionPropertyCodeLocalApicEmulationMode, &apic)?;
        // Without this exit WHP brings pages in by itself, and their cost cannot be reported.
        let offered = capability(&*self.api, WHvCapabilityCodeExtendedVmExits)?.unwrap_or(0);
        let exits: u64 = offered & GPA_ACCESS_FAULT_EXIT;
        self.set_property(WHvPartitionPropertyCodeExtendedVmExits, &exits)?;
        // SAFETY: the handle is ours.
        check("set up a partition", unsafe { self.api.WHvSetupPartition(self.handle) })?;
        for vp in 0..count.into() {
            // SAFETY: the handle is ours.
            check("create a vCPU", unsafe {
                self.api.WHvCreateVirtualProcessor(self.handle, vp, 0)
            })?;
            self.processors += 1;
        }
        Ok(())
    }

    /// Stops the TSC and the timers until a processor next runs. None may be running.
    pub fn suspend_time(&self) -> Result<()> {
        // SAFETY: the handle is ours.
        check("stop the guest's clocks", unsafe { self.api.WHvSuspendPartitionTime(self.handle) })
    }

    pub fn run(&self, vp: u32) -> Result<WHV_RUN_VP_EXIT_CONTEXT> {
        #[repr(align(16))]
        struct Aligned(WHV_RUN_VP_EXIT_CONTEXT);
        let mut exit = Aligned(WHV_RUN_VP_EXIT_CONTEXT::default());
        let buffer = (&raw mut exit.0).cast();
        let size = narrow(size_of_val(&exit.0));
        // SAFETY: the call writes at most `size` bytes. The guest reaches only `self.ram`.
        let result = unsafe { self.api.WHvRunVirtualProcessor(self.handle, vp, buffer, size) };
        check("run the guest", result).map(|()| exit.0)
    }

    /// Ends the processor's present run, or else its next.
    pub fn cancel(&self, vp: u32) -> Result<()> {
        // SAFETY: the handle is ours.
        let call = || unsafe { self.api.WHvCancelRunVirtualProcessor(self.handle, vp, 0) };
        let cancel = || check("stop a vCPU", call());
        (1..CANCEL_ATTEMPTS).fold(cancel(), |last, _| last.or_else(|_| cancel()))
    }

    pub fn request_interrupt(&self, control: &WHV_INTERRUPT_CONTROL) -> Result<()> {
        let size = narrow(size_of_val(control));
        // SAFETY: the call reads `size` bytes.
        let result = unsafe { self.api.WHvRequestInterrupt(self.handle, control, size) };
        check("deliver an interrupt", result)
    }

    pub fn registers(&self, vp: u32, names: &[WHV_REGISTER_NAME]) -> Result<Vec<Value>> {
        let mut values: Vec<Value> = vec![0; names.len()];
        let count = narrow(names.len());
        let to = values.as_mut_ptr().cast();
        // SAFETY: there is room for a value for each name.
        let result = unsafe {
            self.api.WHvGetVirtualProcessorRegisters(self.handle, vp, names.as_ptr(), count, to)
        };
        check("read a vCPU's registers", result).map(|()| values)
    }

    pub fn set_registers(
        &self,
        vp: u32,
        registers: impl IntoIterator<Item = (WHV_REGISTER_NAME, Value)>,
    ) -> Result<()> {
        let (names, values): (Vec<_>, Vec<Value>) = registers.into_iter().unzip();
        let count = narrow(names.len());
        let from = values.as_ptr().cast();
        // SAFETY: there is a value for each name.
        let result = unsafe {
            self.api.WHvSetVirtualProcessorRegisters(self.handle, vp, names.as_ptr(), count, from)
        };
        check("set a vCPU's registers", result)
    }

    pub fn state(&self, vp: u32, kind: WHV_VIRTUAL_PROCESSOR_STATE_TYPE) -> Result<Vec<u8>> {
        let read = |buffer: &mut Vec<u8>| {
            let to = buffer.as_mut_ptr().cast();
            let size = narrow(buffer.len());
            let mut needed = 0;
            // SAFETY: the call writes at most `size` bytes, and one count.
            let result = unsafe {
                self.api.WHvGetVirtualProcessorState(self.handle, vp, kind, to, size, &mut needed)
            };
            buffer.resize(needed as usize, 0);
            result
        };
        let mut buffer = vec![0; 4096];
        let result = match read(&mut buffer) {
            WHV_E_INSUFFICIENT_BUFFER => read(&mut buffer),
            result => result,
        };
        check("read a vCPU's state", result).map(|()| buffer)
    }

    pub fn set_state(&self, vp: u32, kind: i32, state: &[u8]) -> Result<()> {
        let from = state.as_ptr().cast();
        let size = narrow(state.len());
        // SAFETY: the call reads `size` bytes.
        let result =
            unsafe { self.api.WHvSetVirtualProcessorState(self.handle, vp, kind, from, size) };
        check("set a vCPU's state", result)
    }

    /// Walks the guest's page tables, and returns how that went and the address it came to.
    pub fn translate(&self, vp: u32, gva: u64, flags: i32) -> Result<(i32, u64)> {
        let mut outcome = WHV_TRANSLATE_GVA_RESULT::default();
        let mut gpa = 0;
        // SAFETY: the call writes one of each.
        let result = unsafe {
            self.api.WHvTranslateGva(self.handle, vp, gva, flags, &mut outcome, &mut gpa)
        };
        check("translate a guest address", result).map(|()| (outcome.ResultCode, gpa))
    }

    /// Has the host bring in these whole pages, which are registered.
    pub fn populate(&self, pages: &[Range<u64>], access: WHV_MEMORY_ACCESS_TYPE) -> Result<()> {
        let entry = |range: &Range<u64>| WHV_MEMORY_RANGE_ENTRY {
            GuestAddress: range.start,
            SizeInBytes: range.end - range.start,
        };
        let ranges: Vec<_> = pages.iter().map(entry).collect();
        let count = narrow(ranges.len());
        let advice = WHV_ADVISE_GPA_RANGE_POPULATE { AccessType: access, ..Default::default() };
        let code = WHvAdviseGpaRangeCodePopulate;
        let size = narrow(size_of_val(&advice));
        let advice = (&raw const advice).cast();
        // SAFETY: the call reads `count` ranges, and `size` bytes of advice.
        let result = unsafe {
            self.api.WHvAdviseGpaRange(self.handle, ranges.as_ptr(), count, code, advice, size)
        };
        check("bring in the guest's memory", result)
    }
}

impl Mapper for Partition {
    fn register(&self, piece: &Piece) -> Result<()> {
        let write = if piece.writable { WHvMapGpaRangeFlagWrite } else { WHvMapGpaRangeFlagNone };
        let flags = WHvMapGpaRangeFlagRead | WHvMapGpaRangeFlagExecute | write;
        let host = self.ram.host_address(&piece.span).cast();
        let gpa = piece.span.address;
        // SAFETY: the range is in `self.ram`, which is not freed before the partition is gone.
        match unsafe { self.api.WHvMapGpaRange(self.handle, host, gpa, piece.bytes(), flags) } {
            busy @ STATUS_VID_PARTITION_ALREADY_EXISTS => check(
                "run a second VM in one process (end the first, or use another process)",
                busy,
            ),
            result => check("register memory", result),
        }
    }

    fn unregister(&self, piece: &Piece) -> Result<()> {
        let gpa = piece.span.address;
        let size = piece.bytes();
        // SAFETY: the handle is ours.
        check("unregister memory", unsafe { self.api.WHvUnmapGpaRange(self.handle, gpa, size) })
    }

    fn interrupt_vcpus(&self) {
        for vp in 0..self.processors {
            // The VM has its error already. A vCPU that runs on meets it at its next exit.
            _ = self.cancel(vp);
        }
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        for vp in 0..self.processors {
            // SAFETY: nothing runs it, since that would borrow `self`. If this is refused, it goes
            // with the partition.
            unsafe { self.api.WHvDeleteVirtualProcessor(self.handle, vp) };
        }
        // SAFETY: this is the handle's last use.
        if unsafe { self.api.WHvDeletePartition(self.handle) } < 0 {
            // WHP may still refer to it, so it must never be used for anything else.
            std::mem::forget(self.ram.clone());
        }
    }
}
