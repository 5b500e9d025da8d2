//! A strict model of the Windows Hypervisor Platform's documented API, whose vCPUs run on KVM.
//!
//! It answers [`VIOLATION`] to whatever the documentation forbids, and to whatever WHP would get
//! wrong without saying so. It is a test of our logic, and says nothing of WHP's speed or of where
//! WHP departs from its documentation.
//!
//! On Linux, tests link it. Built as a Windows DLL, it takes the place of WHP's own two under Wine.
#![expect(unsafe_code, reason = "implements C functions, and drives KVM")]
#![expect(non_upper_case_globals, reason = "matches on Microsoft's constants")]

mod calls;
mod emulator;
pub mod exits;
mod kvm;
mod linux;
mod partition;
mod processor;
mod registers;
#[cfg(windows)]
mod wine;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use windows_sys::Win32::Foundation::{E_UNEXPECTED, S_OK};
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

pub use self::partition::Partition;

/// The result of a call that broke a rule. The model prints which.
pub const VIOLATION: HRESULT = E_UNEXPECTED;

/// A failure that the documentation provides for, and so no violation.
#[derive(Debug, thiserror::Error)]
#[error("HRESULT {0:#x}")]
struct Refusal(HRESULT);

#[derive(Default)]
pub struct Model(Mutex<State>);

/// What tests can set.
#[derive(Default)]
pub struct State {
    /// Exits that come before any of the guest's own.
    pub script: VecDeque<WHV_RUN_VP_EXIT_CONTEXT>,
    /// The pages that every page walk goes through. It leads to the address that it started from.
    pub page_tables: Vec<u64>,
    /// Whether a walk that fails keeps quiet about where.
    pub walks_hide_address: bool,
    /// Replaces the model's own answers.
    pub capabilities: BTreeMap<WHV_CAPABILITY_CODE, u64>,
    pub lacks_deadline_timer: bool,
    /// Registers that are refused, although their feature is offered.
    pub missing_registers: Vec<WHV_REGISTER_NAME>,
    last_handle: usize,
    partitions: BTreeMap<WHV_PARTITION_HANDLE, Arc<Partition>>,
    emulators: BTreeMap<usize, WHV_EMULATOR_CALLBACKS>,
}

impl Model {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// The partition that was created last.
    pub fn newest(&self) -> Arc<Partition> {
        self.state().partitions.last_key_value().unwrap().1.clone()
    }

    fn partition(&self, handle: WHV_PARTITION_HANDLE) -> Result<Arc<Partition>> {
        self.state().partitions.get(&handle).cloned().context("there is no such partition")
    }
}

fn call(function: &str, body: impl FnOnce() -> Result<()>) -> HRESULT {
    match body().map_err(anyhow::Error::downcast) {
        Ok(()) => S_OK,
        Err(Ok(Refusal(result))) => result,
        Err(Err(violation)) => {
            eprintln!("{function}: {violation:#}");
            VIOLATION
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
