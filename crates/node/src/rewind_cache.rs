//! What the last rewind of a VM had open.
//!
//! Loops rewind thousands of times, and opening and checking the store takes as long as the rewind
//! itself. What is cached here holds for as long as nothing else is done to the VM or its snapshot.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard};

use ramet_core::Name;
use ramet_store::Edition;

use crate::info::VmInfo;
use crate::options::RestoreOptions;
use crate::vm::Vm;

/// Each holds three descriptors.
const MAX_ENTRIES: usize = 32;

#[derive(Debug)]
pub struct LastRewind {
    pub vm: Vm,
    pub record_file: File,
    pub connection: UnixStream,
    pub snapshot: Edition,
    pub options: RestoreOptions,
    pub info: VmInfo,
}

/// Holds those of the VMs that were rewound last.
#[derive(Debug, Default)]
pub struct RewindCache(Mutex<VecDeque<LastRewind>>);

impl RewindCache {
    pub fn take(&self, vm: &Name) -> Option<LastRewind> {
        let mut entries = self.lock();
        let position = entries.iter().position(|entry| entry.vm.name == *vm)?;
        entries.remove(position)
    }

    pub fn insert(&self, entry: LastRewind) {
        let mut entries = self.lock();
        entries.push_front(entry);
        entries.truncate(MAX_ENTRIES);
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<LastRewind>> {
        self.0.lock().expect("no holder panics")
    }
}
