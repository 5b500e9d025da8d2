//! `probe` on a machine in this process: boot it, talk to it, snapshot it and restore it.
#![expect(unsafe_code, reason = "vouches that the guest is stopped while its RAM is captured")]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::Result;
use ramet_hypervisor::whp::Whp;
use ramet_hypervisor::whp::lazy::{Options, Report};
use ramet_hypervisor::{Hypervisor, Vm};
use ramet_memory::{Layout, Ram, RamTracker, Restore, RestoreMode, Restored};
use ramet_probe::Probe;
use ramet_snapshot::stream::Baseline;
use ramet_snapshot::{Chain, Layer, LayerWriter, Placement, Sections};
use ramet_vmm::machine::{Boot, Machine, Parts};
use tempfile::NamedTempFile;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

/// This host's own hypervisor.
#[cfg(windows)]
pub fn native() -> Result<Whp> {
    Ok(Whp::system()?)
}

/// This host's own hypervisor.
#[cfg(target_os = "linux")]
pub fn native() -> Result<ramet_hypervisor::kvm::Kvm> {
    use anyhow::Context;
    use ramet_hypervisor::kvm::Kvm;
    let device = File::options().read(true).write(true).open("/dev/kvm");
    Ok(Kvm::new(device.context("cannot open /dev/kvm")?.into(), Kvm::host_has_two_level_paging()))
}

/// A hypervisor, with what only WHP has: a choice of how RAM is registered.
pub trait BackEnd: Hypervisor + Sized {
    /// None if the back end has no such options.
    fn with_options(&self, options: Options) -> Option<Self>;

    fn registration(vm: &Self::Vm) -> Option<Report>;
}

impl BackEnd for Whp {
    fn with_options(&self, options: Options) -> Option<Self> {
        Some(Whp::with_options(self, options))
    }

    fn registration(vm: &Self::Vm) -> Option<Report> {
        Some(vm.registration())
    }
}

#[cfg(target_os = "linux")]
impl BackEnd for ramet_hypervisor::kvm::Kvm {
    fn with_options(&self, _: Options) -> Option<Self> {
        None
    }

    fn registration(_: &Self::Vm) -> Option<Report> {
        None
    }
}

/// A machine as the stream of its COM1. It is made paused, and runs from its first command.
pub struct Guest<V: Vm> {
    pub machine: Machine<V>,
    pub ram: Arc<Ram>,
    tracker: RamTracker,
    vcpus: u8,
    parent: Vec<Arc<NamedTempFile>>,
    notifier: Receiver<()>,
    output: VecDeque<u8>,
}

pub struct Snapshot {
    pub layout: Layout,
    pub state: Sections,
    vcpus: u8,
    layers: Vec<Arc<NamedTempFile>>,
}

fn parts(ram: &Arc<Ram>, vcpus: u8) -> (Parts, Receiver<()>) {
    let (sender, notifier) = mpsc::sync_channel(1);
    let parts = Parts {
        confine_vcpu: || Ok(()),
        ram: ram.clone(),
        vcpus,
        notifier: Arc::new(move || _ = sender.try_send(())),
        #[cfg(target_os = "linux")]
        disk: None,
    };
    (parts, notifier)
}

pub fn boot<H: Hypervisor>(
    hypervisor: &H,
    layout: Layout,
    vcpus: u8,
) -> Result<Probe<Guest<H::Vm>>> {
    let ram = Arc::new(Ram::blank(layout)?);
    let (parts, notifier) = parts(&ram, vcpus);
    let kernel = tempfile::tempfile()?;
    (&kernel).write_all(ramet_probe::IMAGE)?;
    let boot = Boot { kernel: &kernel, initrd: None, cmdline: "" };
    let machine = Machine::boot(hypervisor, parts, boot)?;
    let tracker = RamTracker::new(ram.clone())?;
    let parent = Vec::new();
    let output = VecDeque::new();
    Ok(Probe::new(Guest { machine, ram, tracker, vcpus, parent, notifier, output }))
}

impl Snapshot {
    /// Maps the snapshot copy-on-write, with `added` more bytes of RAM.
    pub fn restore<H: Hypervisor>(
        &self,
        hypervisor: &H,
        added: u64,
    ) -> Result<Probe<Guest<H::Vm>>> {
        let restore = Restore {
            layout: self.layout.grown_to(self.layout.bytes() + added)?,
            captured_pages: self.layout.pages(),
            chain: Arc::new(open(&self.layers)?),
            mode: RestoreMode::Mmap,
            prefault: false,
            #[cfg(target_os = "linux")]
            hint: None,
        };
        let Restored { ram, tracker, .. } = restore.run()?;
        let (parts, notifier) = parts(&ram, self.vcpus);
        let machine = Machine::restore(hypervisor, parts, &self.state)?;
        let vcpus = self.vcpus;
        let parent = self.layers.clone();
        let output = VecDeque::new();
        Ok(Probe::new(Guest { machine, ram, tracker, vcpus, parent, notifier, output }))
    }
}

fn open(layers: &[Arc<NamedTempFile>]) -> Result<Chain> {
    let open = |path: &Path| Ok(Layer::open(File::open(path)?, path.display().to_string())?);
    layers.iter().map(|file| open(file.path())).collect::<Result<_>>().map(Chain::new)
}

impl<V: Vm> Guest<V> {
    /// Pauses the machine, and saves it as a layer over the snapshot that it came from.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let state = self.machine.save()?;
        let layout = self.ram.layout().clone();
        let mut scratch = BufWriter::new(tempfile::tempfile()?);
        // SAFETY: saving has paused the vCPUs, and a bare machine's devices do not touch RAM.
        unsafe { self.tracker.capture(Baseline::Unchanged, &mut scratch) }?;
        let mut scratch = scratch.into_inner()?;
        scratch.rewind()?;

        let file = NamedTempFile::new()?;
        let placement = if self.parent.is_empty() { Placement::InPlace } else { Placement::Packed };
        let mut layer = LayerWriter::new(file.reopen()?, layout.pages(), placement);
        layer.add_changes(BufReader::new(scratch), &open(&self.parent)?)?;
        layer.finish()?;
        let layers = [self.parent.clone(), vec![Arc::new(file)]].concat();
        Ok(Snapshot { layout, state, vcpus: self.vcpus, layers })
    }

    /// Lets the guest run until it needs attention.
    fn wait(&self) -> io::Result<()> {
        if let Some(why) = self.machine.board().stopped() {
            return Err(io::Error::other(why.clone()));
        }
        self.machine.resume();
        self.notifier.recv_timeout(ANSWER_TIMEOUT).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

impl<V: Vm> Read for Guest<V> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.output.extend(self.machine.board().serial().take_output());
            if !self.output.is_empty() {
                return self.output.read(buffer);
            }
            self.wait()?;
        }
    }
}

impl<V: Vm> Write for Guest<V> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            let taken = self.machine.board().serial().send(bytes);
            if taken > 0 || bytes.is_empty() {
                return Ok(taken);
            }
            self.wait()?;
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
