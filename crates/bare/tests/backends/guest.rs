//! The guests that the tests share: `probe`, and a VM with nothing in it.

use std::cell::RefCell;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use ramet_bare::{BareVm, Boot, Snapshot};
use ramet_core::Id;
use ramet_hypervisor::whp::lazy::{CHUNK, Options, Registration};
use ramet_hypervisor::whp::{Whp, WhpVcpu, WhpVm};
use ramet_hypervisor::{Address, Bus, Hypervisor, Vm};
use ramet_memory::{GROWTH_STEP, Layout, Ram};
use ramet_probe::{PAGE_SIZE, Probe};
use ramet_snapshot::Sections;
use tempfile::TempDir;

use crate::{MIB, options};

pub const SEED: u64 = 7;
pub const RAM: u64 = 64 * MIB;
pub const CHUNK_PAGES: u64 = CHUNK / PAGE_SIZE;
pub const FILLED: Range<u64> = 0..16 * CHUNK_PAGES;
pub const READ_ONLY: u64 = 40 * MIB;

pub type Guest<V> = Probe<BareVm<V>>;

pub fn probe_kernel() -> File {
    let mut kernel = tempfile::tempfile().unwrap();
    kernel.write_all(ramet_probe::IMAGE).unwrap();
    kernel
}

pub fn boot<H: Hypervisor>(hypervisor: &H, vcpus: u8) -> Guest<H::Vm> {
    let layout = Layout { capacity: RAM + 32 * GROWTH_STEP, ..Layout::plain(RAM) };
    let boot = Boot { kernel: &probe_kernel(), initrd: None, cmdline: "" };
    Probe::new(BareVm::boot(hypervisor, layout, vcpus, boot).unwrap())
}

/// A clone with `added` more bytes of RAM than its snapshot.
pub fn restore<H: Hypervisor>(hypervisor: &H, snapshot: &Snapshot, added: u64) -> Guest<H::Vm> {
    let memory = snapshot.layout().bytes() + added;
    Probe::new(BareVm::restore(hypervisor, snapshot, Some(memory)).unwrap())
}

/// A snapshot of `probe` with four vCPUs and a pattern in [`FILLED`], and room for more snapshots.
pub struct Warm {
    pub snapshot: Snapshot,
    folder: TempDir,
}

impl Warm {
    pub fn new(hypervisor: &impl Hypervisor) -> Self {
        let mut probe = boot(hypervisor, 4);
        assert_eq!(probe.info().unwrap().cpus, 4);
        probe.fill(FILLED, SEED).unwrap();
        let folder = tempfile::tempdir().unwrap();
        Self { snapshot: probe.stream().save(folder.path().join("warm")).unwrap(), folder }
    }

    pub fn save(&self, probe: &mut Guest<impl Vm>) -> Snapshot {
        probe.stream().save(self.folder.path().join(Id::random().to_string())).unwrap()
    }
}

/// Reads as 0xee, and keeps what is written.
#[derive(Default)]
pub struct Recorder(pub RefCell<Vec<(Address, Vec<u8>)>>);

impl Bus for Recorder {
    fn read(&self, _: Address, data: &mut [u8]) {
        data.fill(0xee);
    }

    fn write(&self, address: Address, data: &[u8]) {
        self.0.borrow_mut().push((address, data.to_vec()));
    }
}

/// A VM of one vCPU that has no guest.
pub struct Empty {
    pub vm: WhpVm,
    pub vcpu: WhpVcpu,
    pub ram: Arc<Ram>,
    pub bus: Recorder,
}

impl Empty {
    /// It is lazy if it is restored.
    pub fn new(hypervisor: &Whp, saved: Option<&Sections>) -> ramet_hypervisor::Result<Self> {
        let ram = Arc::new(Ram::blank(Layout::plain(RAM)).unwrap());
        let read_only = Vec::from_iter(Some(READ_ONLY..READ_ONLY + CHUNK));
        let options = Options { read_only, ..options(Registration::Lazy) };
        let (vm, mut vcpus) = hypervisor.with_options(options).create_vm(ram.clone(), 1, saved)?;
        let mut vcpu = vcpus.remove(0);
        saved.map_or(Ok(()), |saved| vm.restore(&mut [&mut vcpu], saved))?;
        Ok(Self { vm, vcpu, ram, bus: Recorder::default() })
    }

    pub fn save(&mut self) -> ramet_hypervisor::Result<Sections> {
        let mut state = Sections::default();
        self.vm.save(&mut [&mut self.vcpu], &mut state).map(|()| state)
    }
}
