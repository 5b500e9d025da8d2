//! Every `WHv*` function that the back end calls, with its C signature.
//!
//! All logic is above this, down to pointers, sizes and callbacks, so it runs on any host against
//! another implementation of [`Api`].
#![expect(unsafe_code, reason = "declares C functions")]

use std::ffi::c_void;

use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

macro_rules! declare_api {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        /// The Windows Hypervisor Platform and its instruction emulator.
        #[expect(non_snake_case, reason = "the names are Microsoft's")]
        pub trait Api: Send + Sync {
            $(
                /// # Safety
                /// As Microsoft documents for the function of this name.
                unsafe fn $name(&self, $($argument: $type),*) -> HRESULT;
            )*
        }

        #[cfg(windows)]
        impl Api for System {
            $(
                unsafe fn $name(&self, $($argument: $type),*) -> HRESULT {
                    // SAFETY: the caller keeps the function's contract.
                    unsafe { $name($($argument),*) }
                }
            )*
        }
    };
}

/// The real thing.
#[cfg(windows)]
pub struct System;

type Partition = WHV_PARTITION_HANDLE;

declare_api! {
    fn WHvGetCapability(code: i32, buffer: *mut c_void, size: u32, written: *mut u32);
    fn WHvCreatePartition(partition: *mut Partition);
    fn WHvSetPartitionProperty(partition: Partition, code: i32, buffer: *const c_void, size: u32);
    fn WHvSetupPartition(partition: Partition);
    fn WHvDeletePartition(partition: Partition);
    fn WHvSuspendPartitionTime(partition: Partition);

    fn WHvMapGpaRange(partition: Partition, host: *const c_void, gpa: u64, size: u64, flags: i32);
    fn WHvUnmapGpaRange(partition: Partition, gpa: u64, size: u64);
    fn WHvAdviseGpaRange(
        partition: Partition, ranges: *const WHV_MEMORY_RANGE_ENTRY, count: u32,
        advice: i32, buffer: *const c_void, size: u32,
    );
    fn WHvTranslateGva(
        partition: Partition, vp: u32, gva: u64, flags: i32,
        result: *mut WHV_TRANSLATE_GVA_RESULT, gpa: *mut u64,
    );

    fn WHvCreateVirtualProcessor(partition: Partition, vp: u32, flags: u32);
    fn WHvDeleteVirtualProcessor(partition: Partition, vp: u32);
    fn WHvRunVirtualProcessor(partition: Partition, vp: u32, exit: *mut c_void, size: u32);
    fn WHvCancelRunVirtualProcessor(partition: Partition, vp: u32, flags: u32);
    fn WHvRequestInterrupt(partition: Partition, control: *const WHV_INTERRUPT_CONTROL, size: u32);
    fn WHvGetVirtualProcessorRegisters(
        partition: Partition, vp: u32,
        names: *const i32, count: u32, values: *mut WHV_REGISTER_VALUE,
    );
    fn WHvSetVirtualProcessorRegisters(
        partition: Partition, vp: u32,
        names: *const i32, count: u32, values: *const WHV_REGISTER_VALUE,
    );
    fn WHvGetVirtualProcessorState(
        partition: Partition, vp: u32, kind: i32, buffer: *mut c_void, size: u32, written: *mut u32,
    );
    fn WHvSetVirtualProcessorState(
        partition: Partition, vp: u32, kind: i32, buffer: *const c_void, size: u32,
    );

    fn WHvEmulatorCreateEmulator(
        callbacks: *const WHV_EMULATOR_CALLBACKS, emulator: *mut *mut c_void,
    );
    fn WHvEmulatorDestroyEmulator(emulator: *const c_void);
    fn WHvEmulatorTryIoEmulation(
        emulator: *const c_void, context: *const c_void, vp: *const WHV_VP_EXIT_CONTEXT,
        access: *const WHV_X64_IO_PORT_ACCESS_CONTEXT, status: *mut WHV_EMULATOR_STATUS,
    );
    fn WHvEmulatorTryMmioEmulation(
        emulator: *const c_void, context: *const c_void, vp: *const WHV_VP_EXIT_CONTEXT,
        access: *const WHV_MEMORY_ACCESS_CONTEXT, status: *mut WHV_EMULATOR_STATUS,
    );
}
