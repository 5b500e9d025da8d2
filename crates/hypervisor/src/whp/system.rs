//! Windows' own implementation of [`Api`].
//!
//! Its DLLs exist only while the Windows feature is turned on. They are loaded at run time, so that
//! a program can start without them, and say so.
#![expect(unsafe_code, reason = "loads C functions, and calls them")]

use std::ffi::{CStr, c_void};
use std::io;

use windows_sys::Win32::Foundation::{ERROR_MOD_NOT_FOUND, HMODULE};
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::Win32::System::LibraryLoader::{
    GetProcAddress, LOAD_LIBRARY_SEARCH_SYSTEM32, LoadLibraryExA,
};
use windows_sys::core::HRESULT;

use super::api::Api;
use crate::{Error, Result};

type Untyped = unsafe extern "system" fn() -> isize;

macro_rules! implement {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        /// The functions of this machine's WHP.
        #[expect(non_snake_case, reason = "the names are Microsoft's")]
        pub struct System {
            $($name: unsafe extern "system" fn($($type),*) -> HRESULT,)*
        }

        impl System {
            pub fn load() -> Result<Self> {
                let libraries = [load(c"WinHvPlatform.dll")?, load(c"WinHvEmulation.dll")?];
                Ok(Self {
                    $($name: {
                        type Typed = unsafe extern "system" fn($($type),*) -> HRESULT;
                        let function = find(libraries, concat!(stringify!($name), "\0"))?;
                        // SAFETY: this is its signature, and its library is never unloaded.
                        unsafe { std::mem::transmute::<Untyped, Typed>(function) }
                    },)*
                })
            }
        }

        impl Api for System {
            $(
                unsafe fn $name(&self, $($argument: $type),*) -> HRESULT {
                    // SAFETY: the caller keeps the function's contract.
                    unsafe { (self.$name)($($argument),*) }
                }
            )*
        }
    };
}

crate::with_whp_functions!(implement);

/// Looks only in Windows' own folder, so that a file beside the program cannot take its place.
fn load(name: &CStr) -> Result<HMODULE> {
    let no_file = std::ptr::null_mut();
    // SAFETY: the name ends in a zero, and what it loads is part of Windows.
    let library =
        unsafe { LoadLibraryExA(name.as_ptr().cast(), no_file, LOAD_LIBRARY_SEARCH_SYSTEM32) };
    if !library.is_null() {
        return Ok(library);
    }
    match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(ERROR_MOD_NOT_FOUND.cast_signed()) => {
            Err(Error::WhpOff)
        }
        error => Err(Error::Call { action: "be loaded", error }),
    }
}

fn find(libraries: [HMODULE; 2], name_with_zero: &str) -> Result<Untyped> {
    // SAFETY: the library is loaded, and the name ends in a zero.
    let look_in = |library| unsafe { GetProcAddress(library, name_with_zero.as_ptr()) };
    libraries.into_iter().find_map(look_in).ok_or(Error::WindowsTooOld)
}
