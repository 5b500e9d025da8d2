//! A strict model of the Windows Hypervisor Platform's documented API, whose vCPUs run on KVM.
//!
//! It records as a violation whatever the documentation forbids, and whatever WHP would get wrong
//! without saying so. Any call can be made to fail. It is a test of our logic, and says nothing of
//! WHP's speed or of where WHP departs from its documentation.
#![expect(unsafe_code, reason = "implements C functions, and drives KVM")]
#![expect(non_upper_case_globals, reason = "matches on Microsoft's constants")]

mod calls;
mod emulator;
pub mod exits;
mod partition;
mod processor;
mod registers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use ramet_hypervisor::whp::Whp;
use windows_sys::Win32::Foundation::{E_INVALIDARG, E_OUTOFMEMORY, S_OK};
use windows_sys::Win32::System::Hypervisor::*;
use windows_sys::core::HRESULT;

use self::partition::Partition;

/// A failure that the documentation provides for, and so no violation.
#[derive(Debug, thiserror::Error)]
#[error("HRESULT {0:#x}")]
struct Refusal(HRESULT);

#[derive(Default)]
pub struct Model(Mutex<State>);

/// What tests set, and look at afterwards.
#[derive(Default)]
pub struct State {
    /// Every call so far, by name.
    pub calls: Vec<&'static str>,
    /// The index in `calls` of one that is to fail.
    pub fail_at: Option<usize>,
    /// A function whose calls all fail.
    pub fail_all: Option<&'static str>,
    /// Exits that come before any of the guest's own.
    pub script: VecDeque<WHV_RUN_VP_EXIT_CONTEXT>,
    /// The pages that every page walk goes through. It leads to the address that it started from.
    pub page_tables: Vec<u64>,
    /// Whether a walk that fails keeps quiet about where.
    pub walks_hide_address: bool,
    /// Replaces the model's own answers.
    pub capabilities: BTreeMap<WHV_CAPABILITY_CODE, u64>,
    violations: Vec<String>,
    failed: Vec<&'static str>,
    partitions: BTreeMap<WHV_PARTITION_HANDLE, Arc<Partition>>,
    emulators: BTreeMap<usize, WHV_EMULATOR_CALLBACKS>,
}

impl Model {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn hypervisor(self: &Arc<Self>) -> Whp {
        Whp::new(self.clone()).unwrap()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// The partition that was created last.
    pub fn newest(&self) -> Arc<Partition> {
        self.state().partitions.last_key_value().unwrap().1.clone()
    }

    pub fn count(&self, function: &str) -> usize {
        self.state().calls.iter().filter(|call| **call == function).count()
    }

    /// No rule was broken, and nothing is left but what the model refused to release.
    #[track_caller]
    pub fn assert_all_released(&self) {
        let state = self.state();
        assert_eq!(state.violations, [""; 0], "after failing {:?}", state.failed);
        let refused = |function| state.failed.iter().filter(|call| **call == function).count();
        assert_eq!(state.partitions.len(), refused("WHvDeletePartition"));
        assert_eq!(state.emulators.len(), refused("WHvEmulatorDestroyEmulator"));
    }

    fn call(&self, function: &'static str, body: impl FnOnce() -> Result<()>) -> HRESULT {
        let mut state = self.state();
        let fails = state.fail_at == Some(state.calls.len()) || state.fail_all == Some(function);
        state.calls.push(function);
        if fails {
            state.failed.push(function);
            return E_OUTOFMEMORY;
        }
        drop(state);
        match body().map_err(anyhow::Error::downcast) {
            Ok(()) => S_OK,
            Err(Ok(Refusal(result))) => result,
            Err(Err(violation)) => {
                eprintln!("{function}: {violation:#}");
                self.state().violations.push(format!("{function}: {violation:#}"));
                E_INVALIDARG
            }
        }
    }

    fn partition(&self, handle: WHV_PARTITION_HANDLE) -> Result<Arc<Partition>> {
        self.state().partitions.get(&handle).cloned().context("there is no such partition")
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
