//! One bare guest: its machine, its RAM, and its serial port as a stream.
#![expect(unsafe_code, reason = "vouches that the guest is stopped while its RAM is captured")]

use std::collections::VecDeque;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, SystemTime};

use ramet_core::{Context, Error, Id, Name, Result, random_bytes};
use ramet_hypervisor::{CpuModel, Hypervisor, Platform, Vm};
use ramet_memory::{Layout, Ram, RamTracker, Restore, RestoreMode, Restored};
use ramet_snapshot::stream::Baseline;
use ramet_store::{BootFiles, GuestKind, Manifest, Pages, Spec};
use ramet_vmm::machine::{Boot, Machine, Parts};
use ramet_vmm::stopwatch::micros;

use crate::snapshot::Snapshot;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// A running or paused guest. Reading and writing go to its COM1, and resume it if they must wait.
pub struct BareVm<V: Vm> {
    /// Pauses and resumes the guest, and leads to what only one hypervisor offers.
    pub machine: Machine<V>,
    /// The guest's memory.
    pub ram: Arc<Ram>,
    /// How long a read or a write waits for a guest that is silent. It starts as two minutes.
    pub timeout: Duration,
    tracker: RamTracker,
    spec: Spec,
    /// The host that the guest booted on.
    platform: Platform,
    parent: Option<Snapshot>,
    notified: Receiver<()>,
    output: VecDeque<u8>,
}

impl<V: Vm> BareVm<V> {
    /// A paused guest that is about to run its first instruction.
    pub fn boot(
        hypervisor: &impl Hypervisor<Vm = V>,
        layout: Layout,
        vcpus: u8,
        boot: Boot,
    ) -> Result<Self> {
        // As in an archive, the kernel is not kept: a snapshot has it in its RAM.
        let kernel = Name::internal("kernel", Id::random().0);
        let files = BootFiles { kernel, initrd: None, cmdline: boot.cmdline.into(), stock: false };
        let spec =
            Spec { vcpus, cpu_model: CpuModel::Host, layout, boot: files, guest: GuestKind::Bare };
        let start = || -> ramet_vmm::Result<Self> {
            let ram = Arc::new(Ram::blank(spec.layout.clone())?);
            let (parts, notified) = parts(&ram, vcpus);
            Ok(Self {
                tracker: RamTracker::new(ram.clone())?,
                machine: Machine::boot(hypervisor, parts, boot)?,
                ram,
                timeout: DEFAULT_TIMEOUT,
                spec,
                platform: hypervisor.platform()?,
                parent: None,
                notified,
                output: VecDeque::new(),
            })
        };
        start().cannot("boot the guest")
    }

    /// A paused clone that maps the snapshot's RAM copy-on-write. With `memory`, it has that many
    /// bytes, and the added ones are zero.
    pub fn restore(
        hypervisor: &impl Hypervisor<Vm = V>,
        snapshot: &Snapshot,
        memory: Option<u64>,
    ) -> Result<Self> {
        let Manifest { spec, platform, .. } = &snapshot.manifest;
        let here = hypervisor.platform().cannot("restore the snapshot")?;
        snapshot.manifest.check_nothing_missing(here.lacks(platform))?;
        let layout = spec.layout.grown_to(memory.unwrap_or(spec.layout.bytes()));
        let layout = layout.map_err(Error::invalid)?;
        let start = || -> ramet_vmm::Result<Self> {
            let restore = Restore {
                layout: layout.clone(),
                captured_pages: spec.layout.pages(),
                chain: snapshot.ram.clone(),
                mode: RestoreMode::Mmap,
                prefault: false,
                #[cfg(target_os = "linux")]
                hint: None,
            };
            let Restored { ram, tracker, .. } = restore.run()?;
            let (parts, notified) = parts(&ram, spec.vcpus);
            let machine = Machine::restore(hypervisor, parts, snapshot.state())?;
            machine.announce(random_bytes());
            Ok(Self {
                machine,
                ram,
                timeout: DEFAULT_TIMEOUT,
                tracker,
                spec: Spec { layout, ..spec.clone() },
                platform: platform.clone(),
                parent: Some(snapshot.clone()),
                notified,
                output: VecDeque::new(),
            })
        };
        start().cannot("restore the snapshot")
    }

    /// Pauses the guest, and saves it in a new folder. A clone's snapshot stores only the pages
    /// that differ from the snapshot that it came from, and shares that one's files.
    pub fn save(&mut self, folder: impl AsRef<Path>) -> Result<Snapshot> {
        let started = Instant::now();
        let mut capture = || -> ramet_vmm::Result<_> {
            let state = self.machine.save()?;
            let mut changes = BufWriter::new(tempfile::tempfile()?);
            // SAFETY: saving has paused the vCPUs, and a bare machine's devices do not touch RAM.
            unsafe { self.tracker.capture(Baseline::Unchanged, &mut changes) }?;
            let mut changes = changes.into_inner().map_err(io::Error::from)?;
            changes.rewind()?;
            Ok((state, BufReader::new(changes)))
        };
        let (state, changes) = capture().cannot("capture the guest")?;
        let manifest = Manifest {
            id: Id::random(),
            created: SystemTime::now(),
            parent: None,
            spec: self.spec.clone(),
            platform: self.platform.clone(),
            pages: Pages::default(),
            stored_bytes: 0,
            pause_us: micros(started.elapsed()),
            flatten: false,
        };
        Snapshot::create(folder.as_ref(), manifest, state, self.parent.as_ref(), changes)
    }

    /// Lets the guest run until it needs attention.
    fn wait(&self) -> io::Result<()> {
        if let Some(why) = self.machine.board().stopped() {
            self.machine.pause();
            return Err(io::Error::other(why.clone()));
        }
        self.machine.resume();
        self.notified.recv_timeout(self.timeout).map_err(|_| io::ErrorKind::TimedOut.into())
    }
}

fn parts(ram: &Arc<Ram>, vcpus: u8) -> (Parts, Receiver<()>) {
    let (sender, notified) = mpsc::sync_channel(1);
    let parts = Parts {
        confine_vcpu: || Ok(()),
        ram: ram.clone(),
        vcpus,
        notifier: Arc::new(move || _ = sender.try_send(())),
        #[cfg(target_os = "linux")]
        disk: None,
    };
    (parts, notified)
}

impl<V: Vm> Read for BareVm<V> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.output.is_empty() {
                self.output.extend(self.machine.board().serial().take_output());
            }
            if !self.output.is_empty() {
                return self.output.read(buffer);
            }
            self.wait()?;
        }
    }
}

impl<V: Vm> Write for BareVm<V> {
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
