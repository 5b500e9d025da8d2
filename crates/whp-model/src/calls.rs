//! The model's entry points: each checks its pointers and sizes, and passes the call on.

use std::ffi::c_void;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ramet_hypervisor::whp::Api;
use windows_sys::Win32::Foundation::*;
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;
use zerocopy::IntoBytes;

use crate::partition::{DEADLINE_TIMER, FEATURES, GPA_ACCESS_FAULT_EXIT, Partition};
use crate::{Model, Refusal, call, emulator};

/// Answers into a caller's buffer, or says how large it has to be.
fn answer(value: &[u8], buffer: &mut [u8], written: &mut u32) -> Result<()> {
    *written = value.len().try_into()?;
    let room = buffer.get_mut(..value.len()).ok_or(Refusal(WHV_E_INSUFFICIENT_BUFFER))?;
    room.copy_from_slice(value);
    Ok(())
}

fn aligned(values: *const WHV_REGISTER_VALUE) -> Result<*mut u128> {
    ensure!(values.addr().is_multiple_of(16), "register values must be aligned to 16 bytes");
    Ok(values.cast_mut().cast())
}

impl Model {
    fn capability(&self, code: WHV_CAPABILITY_CODE) -> Result<Vec<u64>> {
        if let Some(value) = self.state().capabilities.get(&code) {
            return Ok(vec![*value]);
        }
        Ok(match code {
            WHvCapabilityCodeHypervisorPresent => vec![1],
            WHvCapabilityCodeFeatures => vec![0b1111],
            WHvCapabilityCodeProcessorVendor => vec![0],
            WHvCapabilityCodeProcessorFeaturesBanks => {
                let hidden = if self.state().lacks_deadline_timer { DEADLINE_TIMER } else { 0 };
                vec![2, FEATURES[0], FEATURES[1] & !hidden]
            }
            WHvCapabilityCodeExtendedVmExits => vec![GPA_ACCESS_FAULT_EXIT | 0b111],
            WHvCapabilityCodeProcessorXsaveFeatures => vec![FEATURES[2]],
            WHvCapabilityCodeProcessorClockFrequency => vec![3_000_000_000],
            _ => bail!(Refusal(WHV_E_UNKNOWN_CAPABILITY)),
        })
    }

    /// Handles are never used twice, so a stale one is noticed.
    fn new_handle(&self) -> usize {
        let mut state = self.state();
        state.last_handle += 1;
        state.last_handle
    }

    fn check_registers_exist(&self, names: &[WHV_REGISTER_NAME]) -> Result<()> {
        let missing = &self.state().missing_registers;
        ensure!(!names.iter().any(|name| missing.contains(name)), Refusal(E_INVALIDARG));
        Ok(())
    }

    fn emulator(&self, handle: *const c_void, context: *const c_void) -> Result<emulator::Call> {
        let callbacks = self.state().emulators.get(&handle.addr()).copied();
        Ok(emulator::Call { callbacks: callbacks.context("there is no such emulator")?, context })
    }
}

impl Api for Model {
    unsafe fn WHvGetCapability(
        &self,
        code: i32,
        to: *mut c_void,
        size: u32,
        written: *mut u32,
    ) -> HRESULT {
        // SAFETY: the caller lends `size` bytes, and a count.
        let (to, written) =
            unsafe { (from_raw_parts_mut(to.cast(), size as usize), &mut *written) };
        call("WHvGetCapability", || {
            ensure!(size >= 8, "the buffer must hold 64 bits");
            answer(self.capability(code)?.as_bytes(), to, written)
        })
    }

    unsafe fn WHvCreatePartition(&self, partition: *mut isize) -> HRESULT {
        call("WHvCreatePartition", || {
            let handle = self.new_handle().cast_signed();
            self.state().partitions.insert(handle, Arc::<Partition>::default());
            // SAFETY: the caller lends room for a handle.
            unsafe { partition.write(handle) };
            Ok(())
        })
    }

    unsafe fn WHvSetPartitionProperty(
        &self,
        partition: isize,
        code: i32,
        value: *const c_void,
        size: u32,
    ) -> HRESULT {
        // SAFETY: the caller lends `size` bytes.
        let value = unsafe { from_raw_parts(value.cast(), size as usize) };
        call("WHvSetPartitionProperty", || self.partition(partition)?.set_property(code, value))
    }

    unsafe fn WHvSetupPartition(&self, partition: isize) -> HRESULT {
        call("WHvSetupPartition", || self.partition(partition)?.set_up())
    }

    unsafe fn WHvDeletePartition(&self, partition: isize) -> HRESULT {
        call("WHvDeletePartition", || {
            let partition = self.state().partitions.remove(&partition);
            partition.context("there is no such partition")?.check_backing()
        })
    }

    unsafe fn WHvSuspendPartitionTime(&self, partition: isize) -> HRESULT {
        call("WHvSuspendPartitionTime", || self.partition(partition)?.suspend_time())
    }

    unsafe fn WHvMapGpaRange(
        &self,
        partition: isize,
        host: *const c_void,
        gpa: u64,
        size: u64,
        flags: i32,
    ) -> HRESULT {
        call("WHvMapGpaRange", || {
            let mut others = self.state().partitions.clone();
            others.remove(&partition);
            // A partition that could not be deleted has been given up, with no memory left in it.
            if others.values().any(|other| !other.mapped().is_empty()) {
                bail!(Refusal(STATUS_VID_PARTITION_ALREADY_EXISTS));
            }
            self.partition(partition)?.map(host.expose_provenance(), gpa, size, flags)
        })
    }

    unsafe fn WHvUnmapGpaRange(&self, partition: isize, gpa: u64, size: u64) -> HRESULT {
        call("WHvUnmapGpaRange", || self.partition(partition)?.unmap(gpa, size))
    }

    unsafe fn WHvAdviseGpaRange(
        &self,
        partition: isize,
        ranges: *const WHV_MEMORY_RANGE_ENTRY,
        count: u32,
        advice: i32,
        _: *const c_void,
        size: u32,
    ) -> HRESULT {
        // SAFETY: the caller lends `count` ranges.
        let ranges = unsafe { from_raw_parts(ranges, count as usize) };
        call("WHvAdviseGpaRange", || {
            ensure!(
                count > 0 && advice == WHvAdviseGpaRangeCodePopulate && size == 8,
                "bad advice"
            );
            let partition = self.partition(partition)?;
            let addresses = |range: &WHV_MEMORY_RANGE_ENTRY| {
                range.GuestAddress..range.GuestAddress + range.SizeInBytes
            };
            ranges.iter().try_for_each(|range| partition.populate(addresses(range)))
        })
    }

    unsafe fn WHvTranslateGva(
        &self,
        partition: isize,
        vp: u32,
        gva: u64,
        _: i32,
        result: *mut WHV_TRANSLATE_GVA_RESULT,
        gpa: *mut u64,
    ) -> HRESULT {
        // SAFETY: the caller lends room for both results.
        let (code, gpa) = unsafe { (&mut (*result).ResultCode, &mut *gpa) };
        call("WHvTranslateGva", || {
            let partition = self.partition(partition)?;
            let state = self.state();
            drop(partition.processor(vp)?.stopped()?);
            (*code, *gpa) = match state.page_tables.iter().find(|at| partition.find(**at).is_none())
            {
                Some(_) if state.walks_hide_address => (WHvTranslateGvaResultGpaUnmapped, 0),
                Some(table) => (WHvTranslateGvaResultGpaUnmapped, *table),
                None => (WHvTranslateGvaResultSuccess, gva),
            };
            Ok(())
        })
    }

    unsafe fn WHvCreateVirtualProcessor(&self, partition: isize, vp: u32, flags: u32) -> HRESULT {
        call("WHvCreateVirtualProcessor", || {
            ensure!(flags == 0, "the flags must be zero");
            self.partition(partition)?.create_processor(vp)
        })
    }

    unsafe fn WHvDeleteVirtualProcessor(&self, partition: isize, vp: u32) -> HRESULT {
        call("WHvDeleteVirtualProcessor", || self.partition(partition)?.delete_processor(vp))
    }

    unsafe fn WHvRunVirtualProcessor(
        &self,
        partition: isize,
        vp: u32,
        exit: *mut c_void,
        size: u32,
    ) -> HRESULT {
        call("WHvRunVirtualProcessor", || {
            ensure!(size == 224 && exit.addr().is_multiple_of(16), "that is no exit context");
            let partition = self.partition(partition)?;
            let scripted = self.state().script.pop_front();
            let context = partition.run(vp, scripted)?;
            // SAFETY: the caller lends room for a context, as checked above.
            unsafe { exit.cast::<WHV_RUN_VP_EXIT_CONTEXT>().write(context) };
            Ok(())
        })
    }

    unsafe fn WHvCancelRunVirtualProcessor(
        &self,
        partition: isize,
        vp: u32,
        flags: u32,
    ) -> HRESULT {
        call("WHvCancelRunVirtualProcessor", || {
            ensure!(flags == 0, "the flags must be zero");
            self.partition(partition)?.processor(vp).map(|processor| processor.cancel())
        })
    }

    unsafe fn WHvRequestInterrupt(
        &self,
        partition: isize,
        control: *const WHV_INTERRUPT_CONTROL,
        size: u32,
    ) -> HRESULT {
        call("WHvRequestInterrupt", || {
            ensure!(size == 16, "that is no interrupt control");
            // SAFETY: the caller lends one.
            self.partition(partition)?.interrupt(unsafe { &*control })
        })
    }

    unsafe fn WHvGetVirtualProcessorRegisters(
        &self,
        partition: isize,
        vp: u32,
        names: *const i32,
        count: u32,
        values: *mut WHV_REGISTER_VALUE,
    ) -> HRESULT {
        call("WHvGetVirtualProcessorRegisters", || {
            let values = aligned(values)?;
            let count = count as usize;
            // SAFETY: the caller lends `count` of each.
            let (names, values) =
                unsafe { (from_raw_parts(names, count), from_raw_parts_mut(values, count)) };
            self.check_registers_exist(names)?;
            values.copy_from_slice(&self.partition(partition)?.registers(vp, names)?);
            Ok(())
        })
    }

    unsafe fn WHvSetVirtualProcessorRegisters(
        &self,
        partition: isize,
        vp: u32,
        names: *const i32,
        count: u32,
        values: *const WHV_REGISTER_VALUE,
    ) -> HRESULT {
        call("WHvSetVirtualProcessorRegisters", || {
            let values = aligned(values)?;
            let count = count as usize;
            // SAFETY: the caller lends `count` of each.
            let (names, values) =
                unsafe { (from_raw_parts(names, count), from_raw_parts(values, count)) };
            self.check_registers_exist(names)?;
            let registers = names.iter().copied().zip(values.iter().copied()).collect();
            self.partition(partition)?.set_registers(vp, &registers)
        })
    }

    unsafe fn WHvGetVirtualProcessorState(
        &self,
        partition: isize,
        vp: u32,
        kind: i32,
        to: *mut c_void,
        size: u32,
        written: *mut u32,
    ) -> HRESULT {
        // SAFETY: the caller lends `size` bytes, and a count.
        let (to, written) =
            unsafe { (from_raw_parts_mut(to.cast(), size as usize), &mut *written) };
        call("WHvGetVirtualProcessorState", || {
            answer(&self.partition(partition)?.processor(vp)?.stopped()?.state(kind)?, to, written)
        })
    }

    unsafe fn WHvSetVirtualProcessorState(
        &self,
        partition: isize,
        vp: u32,
        kind: i32,
        state: *const c_void,
        size: u32,
    ) -> HRESULT {
        // SAFETY: the caller lends `size` bytes.
        let state = unsafe { from_raw_parts(state.cast(), size as usize) };
        call("WHvSetVirtualProcessorState", || {
            self.partition(partition)?.processor(vp)?.stopped()?.set_state(kind, state)
        })
    }

    unsafe fn WHvEmulatorCreateEmulator(
        &self,
        callbacks: *const WHV_EMULATOR_CALLBACKS,
        emulator: *mut *mut c_void,
    ) -> HRESULT {
        // SAFETY: the caller lends the callbacks, and room for a handle.
        let (callbacks, emulator) = unsafe { (*callbacks, &mut *emulator) };
        call("WHvEmulatorCreateEmulator", || {
            ensure!(callbacks.Size as usize == size_of_val(&callbacks), "the size is wrong");
            *emulator = std::ptr::without_provenance_mut(self.new_handle());
            self.state().emulators.insert(emulator.addr(), callbacks);
            Ok(())
        })
    }

    unsafe fn WHvEmulatorDestroyEmulator(&self, emulator: *const c_void) -> HRESULT {
        call("WHvEmulatorDestroyEmulator", || {
            self.state()
                .emulators
                .remove(&emulator.addr())
                .map(drop)
                .context("there is no such emulator")
        })
    }

    unsafe fn WHvEmulatorTryIoEmulation(
        &self,
        emulator: *const c_void,
        context: *const c_void,
        _: *const WHV_VP_EXIT_CONTEXT,
        access: *const WHV_X64_IO_PORT_ACCESS_CONTEXT,
        status: *mut WHV_EMULATOR_STATUS,
    ) -> HRESULT {
        // SAFETY: the caller lends the access, and room for a status.
        let (access, status) = unsafe { (&*access, &mut *status) };
        call("WHvEmulatorTryIoEmulation", || {
            *status = emulator::status(self.emulator(emulator, context)?.string(access));
            Ok(())
        })
    }

    unsafe fn WHvEmulatorTryMmioEmulation(
        &self,
        emulator: *const c_void,
        context: *const c_void,
        _: *const WHV_VP_EXIT_CONTEXT,
        access: *const WHV_MEMORY_ACCESS_CONTEXT,
        status: *mut WHV_EMULATOR_STATUS,
    ) -> HRESULT {
        // SAFETY: the caller lends the access, and room for a status.
        let (access, status) = unsafe { (&*access, &mut *status) };
        call("WHvEmulatorTryMmioEmulation", || {
            let is_ram = self.state().partitions.values().any(|any| any.find(access.Gpa).is_some());
            ensure!(!is_ram, "a fault in RAM at {:#x} fell through to emulation", access.Gpa);
            *status = emulator::status(self.emulator(emulator, context)?.mov(access));
            Ok(())
        })
    }
}
