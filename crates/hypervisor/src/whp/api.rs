//! Every `WHv*` function that the back end calls, with its C signature.
//!
//! All logic is above this, down to pointers, sizes and callbacks, so it runs on any host against
//! another implementation of [`Api`].
#![expect(unsafe_code, reason = "declares C functions")]

use std::ffi::c_void;

use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

/// Passes the list of functions to another macro, which can then implement or export them all.
/// Each returns an `HRESULT`. The caller imports `c_void` and windows-sys' `Hypervisor::*`.
#[macro_export]
macro_rules! with_whp_functions {
    ($user:ident) => {
        $user! {
            fn WHvGetCapability(code: i32, buffer: *mut c_void, size: u32, written: *mut u32);
            fn WHvCreatePartition(partition: *mut WHV_PARTITION_HANDLE);
            fn WHvSetPartitionProperty(
                partition: WHV_PARTITION_HANDLE, code: i32, buffer: *const c_void, size: u32,
            );
            fn WHvSetupPartition(partition: WHV_PARTITION_HANDLE);
            fn WHvDeletePartition(partition: WHV_PARTITION_HANDLE);
            fn WHvSuspendPartitionTime(partition: WHV_PARTITION_HANDLE);

            fn WHvMapGpaRange(
                partition: WHV_PARTITION_HANDLE, host: *const c_void, gpa: u64, size: u64,
                flags: i32,
            );
            fn WHvUnmapGpaRange(partition: WHV_PARTITION_HANDLE, gpa: u64, size: u64);
            fn WHvAdviseGpaRange(
                partition: WHV_PARTITION_HANDLE, ranges: *const WHV_MEMORY_RANGE_ENTRY, count: u32,
                advice: i32, buffer: *const c_void, size: u32,
            );
            fn WHvTranslateGva(
                partition: WHV_PARTITION_HANDLE, vp: u32, gva: u64, flags: i32,
                result: *mut WHV_TRANSLATE_GVA_RESULT, gpa: *mut u64,
            );

            fn WHvCreateVirtualProcessor(partition: WHV_PARTITION_HANDLE, vp: u32, flags: u32);
            fn WHvDeleteVirtualProcessor(partition: WHV_PARTITION_HANDLE, vp: u32);
            fn WHvRunVirtualProcessor(
                partition: WHV_PARTITION_HANDLE, vp: u32, exit: *mut c_void, size: u32,
            );
            fn WHvCancelRunVirtualProcessor(partition: WHV_PARTITION_HANDLE, vp: u32, flags: u32);
            fn WHvRequestInterrupt(
                partition: WHV_PARTITION_HANDLE, control: *const WHV_INTERRUPT_CONTROL, size: u32,
            );
            fn WHvGetVirtualProcessorRegisters(
                partition: WHV_PARTITION_HANDLE, vp: u32, names: *const i32, count: u32,
                values: *mut WHV_REGISTER_VALUE,
            );
            fn WHvSetVirtualProcessorRegisters(
                partition: WHV_PARTITION_HANDLE, vp: u32, names: *const i32, count: u32,
                values: *const WHV_REGISTER_VALUE,
            );
            fn WHvGetVirtualProcessorState(
                partition: WHV_PARTITION_HANDLE, vp: u32, kind: i32, buffer: *mut c_void, size: u32,
                written: *mut u32,
            );
            fn WHvSetVirtualProcessorState(
                partition: WHV_PARTITION_HANDLE, vp: u32, kind: i32, buffer: *const c_void,
                size: u32,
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
    };
}

macro_rules! declare {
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

        // Holds each signature to Microsoft's, and imports nothing.
        $(const _: unsafe extern "system" fn($($type),*) -> HRESULT = $name;)*
    };
}

with_whp_functions!(declare);
