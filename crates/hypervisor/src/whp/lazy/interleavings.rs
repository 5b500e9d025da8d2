//! Faults, failure and teardown, in every order that the registry's locks allow.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use ramet_memory::Layout;
use shuttle::thread;

use super::{CHUNK, Mapper, Registry};
use crate::whp::lazy::{Options, Origin, Piece, Registration, plan};
use crate::{Error, Result};

/// What the hypervisor would know. Its lock is the real one, which shuttle does not schedule on.
#[derive(Default)]
struct Record {
    registered: BTreeSet<u64>,
    attempts: Vec<u64>,
    refused: Option<u64>,
    interrupted: bool,
    backing_freed: bool,
}

struct Strict(Arc<Mutex<Record>>);

impl Mapper for Strict {
    fn register(&self, piece: &Piece) -> Result<()> {
        // The call takes time, in which other vCPUs go on.
        thread::yield_now();
        let mut record = self.0.lock().unwrap();
        let address = piece.span.address;
        assert!(!record.attempts.contains(&address), "{address:#x} was tried twice");
        record.attempts.push(address);
        if record.refused == Some(address) {
            return Err(Error::Guest("refused".into()));
        }
        record.registered.insert(address);
        Ok(())
    }

    fn unregister(&self, piece: &Piece) -> Result<()> {
        assert!(self.0.lock().unwrap().registered.remove(&piece.span.address));
        Ok(())
    }

    fn interrupt_vcpus(&self) {
        self.0.lock().unwrap().interrupted = true;
    }
}

impl Drop for Strict {
    fn drop(&mut self) {
        let mut record = self.0.lock().unwrap();
        assert!(record.registered.is_empty(), "the backing is freed while registered");
        record.backing_freed = true;
    }
}

/// Lazy RAM of three chunks, to keep the search small.
fn registry(refused: Option<u64>) -> (Arc<Registry<Strict>>, Arc<Mutex<Record>>) {
    let options = Options { registration: Registration::Lazy, ..Options::default() };
    let pieces = plan(&Layout::plain(64 << 20), Origin::Snapshot, &options);
    let record = Arc::new(Mutex::new(Record { refused, ..Record::default() }));
    let small = [pieces[1].part(CHUNK..4 * CHUNK)];
    (Arc::new(Registry::new(Strict(record.clone()), &small, 2).unwrap()), record)
}

/// A vCPU that faults at `address`, while its owner lets go of the registry.
fn fault_at(
    address: u64,
    registry: &Arc<Registry<Strict>>,
    record: &Arc<Mutex<Record>>,
) -> thread::JoinHandle<Result<()>> {
    let registry = registry.clone();
    let record = record.clone();
    thread::spawn(move || {
        registry.fault(address)?;
        let registered = record.lock().unwrap().registered.contains(&(address / CHUNK * CHUNK));
        assert!(registered, "the access is retried before its chunk is registered");
        Ok(())
    })
}

/// Searches every schedule of two vCPUs, and samples those of more.
fn explore(test: fn(&[u64])) {
    shuttle::check_dfs(move || test(&[CHUNK, CHUNK + 8]), None);
    shuttle::check_dfs(move || test(&[CHUNK, 2 * CHUNK]), None);
    shuttle::check_random(move || test(&[CHUNK, 2 * CHUNK, CHUNK + 8, 2 * CHUNK + 8]), 2000);
}

#[test]
fn racing_faults_register_a_chunk_once_and_teardown_waits_for_them() {
    explore(|addresses| {
        let (registry, record) = registry(None);
        let vcpus: Vec<_> = addresses.iter().map(|at| fault_at(*at, &registry, &record)).collect();
        drop(registry);
        vcpus.into_iter().for_each(|vcpu| vcpu.join().unwrap().unwrap());
        let touched: BTreeSet<_> = addresses.iter().map(|at| at / CHUNK).collect();
        let record = record.lock().unwrap();
        assert_eq!(record.attempts.len(), touched.len());
        assert!(record.backing_freed);
    });
}

#[test]
fn a_failed_registration_is_one_error_for_all_and_leaves_nothing_registered() {
    explore(|addresses| {
        let (registry, record) = registry(Some(CHUNK));
        let vcpus: Vec<_> = addresses.iter().map(|at| fault_at(*at, &registry, &record)).collect();
        drop(registry);
        let results: Vec<_> = vcpus.into_iter().map(|vcpu| vcpu.join().unwrap()).collect();
        for (address, result) in addresses.iter().zip(&results) {
            assert!(result.is_err() || address / CHUNK != 1, "it ran on without its chunk");
        }
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        assert_eq!(errors.map(Error::to_string).collect::<BTreeSet<_>>().len(), 1);
        assert!(record.lock().unwrap().backing_freed);
    });
}

#[test]
fn a_vcpu_that_is_about_to_enter_the_guest_cannot_miss_a_failure() {
    let test = || {
        let (registry, record) = registry(Some(CHUNK));
        let failing = fault_at(CHUNK, &registry, &record);
        thread::yield_now();
        // As a back end does: an interruption is used up, and then the registry is asked.
        record.lock().unwrap().interrupted = false;
        let entered = registry.check().is_ok();
        failing.join().unwrap().unwrap_err();
        assert!(!entered || record.lock().unwrap().interrupted, "it would run on for ever");
        assert!(registry.check().is_err());
    };
    shuttle::check_dfs(test, None);
}

#[test]
fn faults_that_registration_does_not_cure_end_the_vm() {
    let test = || {
        let (registry, _) = registry(None);
        let retries = (0..100).take_while(|_| registry.fault(CHUNK).is_ok()).count();
        assert_eq!(retries, 1 + 4 * 2);
        assert!(registry.check().unwrap_err().to_string().contains("keeps faulting at 0x200000"));
    };
    shuttle::check_dfs(test, None);
}
