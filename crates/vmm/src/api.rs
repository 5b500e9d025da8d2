//! What the manager and a VMM process say to each other.
//!
//! The VMM starts with one socket, its *lifeline*. On it come a [`Launch`] and then [`Request`]s,
//! and each gets an [`Answer`]. Until [`Request::Detach`], the VM ends when the lifeline closes.
//! Later requests arrive on connections to the listener.
//!
//! A VMM outlives an upgrade of Ramet. So the requests that a running VMM takes, and their answers,
//! keep their encoding, and new ones are added at the end.

use std::time::Duration;

use ramet_devices::{DiskLimits, OverlayLifetime};
use ramet_hypervisor::CpuModel;
use ramet_memory::{Layout, RestoreMode};
use ramet_protocol::control::Wake;
use ramet_protocol::ipc::Fd;
use ramet_snapshot::Sections;
use serde::{Deserialize, Serialize};

use crate::stopwatch::Timings;

/// Names the contents of a VM at one instant.
pub type CaptureId = [u8; 16];

pub type Answer<T> = Result<T, String>;

/// The longest that a [`Request::Flush`] takes.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(600);

/// A VM is set up, and paused.
#[derive(Debug, Serialize, Deserialize)]
pub struct Built {
    pub timings: Timings,
    /// Whether the kernel has Landlock. The rest of the confinement is in force, or the VMM ends.
    pub landlock: bool,
}

/// All that a VM is made from. The answer is [`Built`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub kvm: Fd,
    pub two_level_paging: bool,
    /// The VMM holds a POSIX lock on this while it lives, and writes into it why it stopped.
    pub status: Fd,
    pub vcpus: u8,
    pub layout: Layout,
    pub start: Start,
    pub disk: Option<DiskFiles>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Start {
    Boot {
        kernel: Fd,
        initrd: Option<Fd>,
        cmdline: String,
        cpu_model: CpuModel,
    },
    Restore {
        id: CaptureId,
        state: Sections,
        layers: Vec<LayerFile>,
        captured_pages: u64,
        mode: RestoreMode,
        prefault: bool,
        /// The file where clones share their hint: the pages that they are likely to touch.
        hint: Option<Fd>,
        /// The file to which clones of a template append the disk pages that they have read.
        disk_reads: Option<Fd>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LayerFile {
    /// Open for reading only.
    pub fd: Fd,
    /// For errors.
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskFiles {
    pub layers: Vec<LayerFile>,
    pub overlay: Fd,
    pub pages: u64,
    pub overlay_lifetime: OverlayLifetime,
    pub limits: DiskLimits,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Runs the guest for the first time. Answered once a Linux guest has confirmed.
    Begin(Box<Wiring>, Generation),
    /// Lets the VM outlive its lifeline.
    Detach,
    /// The connection becomes a stream to the agent. Not answered.
    Agent,
    /// The connection is joined to COM1. Not answered.
    Console,
    Pause,
    Resume,
    /// The answer is [`Captured`].
    Capture(Capture),
    /// Goes back to the snapshot that RAM is mapped from. The connection can then carry another.
    Rewind(Generation),
    /// Asks a Linux guest to power off.
    Shutdown,
    /// Gives the NIC a packet socket, in place of any that it had. Since version 2.
    AttachLink(Fd),
    /// Ends the VM, and lets it leave a hint first. Not answered.
    End,
    /// Has a Linux guest write its file systems to its disk. Since version 2.
    Flush,
    /// The answer is the runs of disk pages that the guest has read from its layers, and that the
    /// VMM has not yet reported. Only a VM that builds a template is asked.
    TakeDiskReads,
}

impl Request {
    /// For the log, which must not hold what a request carries: a guest's identity and environment.
    pub(crate) fn action(&self) -> &'static str {
        match self {
            Self::Begin(..) => "run the guest",
            Self::Detach => "detach",
            Self::Agent => "connect to the agent",
            Self::Console => "connect to the console",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Capture(_) => "capture",
            Self::Rewind(_) => "rewind",
            Self::Shutdown => "shut down",
            Self::AttachLink(_) => "attach a network",
            Self::End => "end",
            Self::Flush => "flush",
            Self::TakeDiskReads => "list what the guest has read",
        }
    }
}

/// What a VM needs to run, and not to be built: the manager prepares it meanwhile.
#[derive(Debug, Serialize, Deserialize)]
pub struct Wiring {
    pub listener: Fd,
    pub log: Fd,
    /// A socket to join to the agent, or to COM1 of a bare VM, before the guest runs.
    pub first_stream: Option<Fd>,
}

/// Who a guest is from now on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Generation {
    pub id: [u8; 16],
    /// For a Linux guest. The VMM fills in the entropy, the clock and the added memory.
    pub wake: Option<Box<Wake>>,
    /// How long it has to confirm.
    pub timeout: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Capture {
    pub id: CaptureId,
    /// What the pages will be compared with: the VM's origin, or an earlier capture.
    pub parent: Option<CaptureId>,
    /// Gets a page stream of RAM, and then one of the disk if there is one.
    pub scratch: Fd,
    pub stay_paused: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Captured {
    pub state: Sections,
    pub pause: Duration,
}
