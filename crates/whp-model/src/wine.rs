//! The model as a Windows DLL, which works only under Wine.

use std::ffi::c_void;
use std::sync::LazyLock;

use ramet_hypervisor::whp::Api;
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
use windows_sys::Win32::System::Memory::{MEMORY_BASIC_INFORMATION, VirtualQuery};
use windows_sys::core::{HRESULT, s};

use crate::Model;

static MODEL: LazyLock<Model> = LazyLock::new(|| {
    assert!(is_wine(), "the model makes Linux system calls, which Windows would take for its own");
    Model::default()
});

macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "system" fn $name($($argument: $type),*) -> HRESULT {
                // SAFETY: the caller keeps the function's contract.
                unsafe { MODEL.$name($($argument),*) }
            }
        )*
    };
}

ramet_hypervisor::with_whp_functions!(export);

fn is_wine() -> bool {
    // SAFETY: both names end in a zero, and every process has that library.
    unsafe { GetProcAddress(GetModuleHandleA(s!("ntdll.dll")), s!("wine_get_version")) }.is_some()
}

/// Where the allocation or file view starts that holds `address`.
pub fn allocation_of(address: usize) -> usize {
    let mut found = MEMORY_BASIC_INFORMATION::default();
    // SAFETY: the call fills in one struct, and takes any address.
    unsafe { VirtualQuery(address as *const _, &mut found, size_of_val(&found)) };
    found.AllocationBase.addr()
}
