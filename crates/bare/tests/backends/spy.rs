//! Wraps an implementation of WHP, real or not, to count its calls and to make them fail.
#![expect(unsafe_code, reason = "passes C calls on")]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard};

use ramet_hypervisor::whp::{Api, Whp};
use windows_sys::Win32::Foundation::{E_OUTOFMEMORY, E_UNEXPECTED};
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

#[cfg(target_os = "linux")]
type Inner = ramet_whp_model::Model;
#[cfg(windows)]
type Inner = ramet_hypervisor::whp::System;

/// Each function that makes something, with the one that releases it.
const PAIRS: [(&str, &str); 4] = [
    ("WHvCreatePartition", "WHvDeletePartition"),
    ("WHvEmulatorCreateEmulator", "WHvEmulatorDestroyEmulator"),
    ("WHvCreateVirtualProcessor", "WHvDeleteVirtualProcessor"),
    ("WHvMapGpaRange", "WHvUnmapGpaRange"),
];
/// Nothing else would release these, so they are carried out even when they are said to fail. A
/// partition that was left would keep the next test from making one.
const ALWAYS_CARRIED_OUT: [&str; 2] = ["WHvDeletePartition", "WHvEmulatorDestroyEmulator"];

pub struct Spy {
    pub inner: Inner,
    record: Mutex<Record>,
}

#[derive(Default)]
pub struct Record {
    /// The index in `calls` of one that is to fail.
    pub fail_at: Option<usize>,
    /// A function whose calls all fail.
    pub fail_all: Option<&'static str>,
    /// Every call so far, by name.
    pub calls: Vec<&'static str>,
    /// Those that were made to fail.
    pub failed: Vec<&'static str>,
    /// How many calls have yet to return.
    pub in_progress: usize,
    succeeded: BTreeMap<&'static str, usize>,
    /// Calls for which the model found a rule broken.
    violations: Vec<&'static str>,
}

/// Runs a test, and then checks that it broke no rule and released all that it made.
pub fn with_whp<T>(test: impl FnOnce(&Arc<Spy>) -> T) -> T {
    #[cfg(windows)]
    let _turn = take_turn();
    #[cfg(windows)]
    let inner = Inner::load().unwrap();
    #[cfg(target_os = "linux")]
    let inner = Inner::default();
    let spy = Arc::new(Spy { inner, record: Mutex::default() });
    let outcome = test(&spy);
    spy.assert_all_released();
    outcome
}

/// A process on Windows has one VM at a time.
#[cfg(windows)]
pub fn take_turn() -> MutexGuard<'static, ()> {
    static ONE_VM: Mutex<()> = Mutex::new(());
    ONE_VM.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl Spy {
    pub fn hypervisor(self: &Arc<Self>) -> Whp {
        Whp::new(self.clone()).unwrap()
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub fn count(&self, function: &str) -> usize {
        self.record().calls.iter().filter(|call| **call == function).count()
    }

    fn assert_all_released(&self) {
        let record = self.record();
        assert_eq!(record.violations, [""; 0], "after failing {:?}", record.failed);
        for (make, release) in PAIRS {
            let succeeded = |function| record.succeeded.get(function).copied().unwrap_or(0);
            let refused = record.failed.iter().filter(|call| **call == release).count();
            let (made, released) = (succeeded(make), succeeded(release));
            let expected = released..=released + refused;
            assert!(expected.contains(&made), "{made} of {make}, and {released} of {release}");
        }
    }

    fn call(&self, function: &'static str, real: impl FnOnce() -> HRESULT) -> HRESULT {
        let mut record = self.record();
        let fails = record.fail_at == Some(record.calls.len()) || record.fail_all == Some(function);
        record.calls.push(function);
        if fails {
            record.failed.push(function);
            if !ALWAYS_CARRIED_OUT.contains(&function) {
                return E_OUTOFMEMORY;
            }
        }
        record.in_progress += 1;
        drop(record);
        let result = real();
        let mut record = self.record();
        record.in_progress -= 1;
        match result {
            0.. => *record.succeeded.entry(function).or_default() += 1,
            E_UNEXPECTED => record.violations.push(function),
            _ => {}
        }
        if fails { E_OUTOFMEMORY } else { result }
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        impl Api for Spy {
            $(
                unsafe fn $name(&self, $($argument: $type),*) -> HRESULT {
                    // SAFETY: the caller keeps the function's contract.
                    self.call(stringify!($name), || unsafe { self.inner.$name($($argument),*) })
                }
            )*
        }
    };
}

ramet_hypervisor::with_whp_functions!(pass_on);
