//! The programs under test, each with a snapshot of the same warmed guest.

mod api;
mod cloud_hypervisor;
mod contender;
mod firecracker;
mod floor;
pub mod ramet;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use ramet_manager::has_hardware_virtualization;
use tempfile::TempDir;

pub use cloud_hypervisor::CloudHypervisor;
pub use contender::{Contender, Mode};
pub use firecracker::{Capture, Firecracker, snapshot_editor};
pub use floor::Floor;
pub use ramet::{BASE, LINUX, Ramet, WARMED};

use super::jobs::{self, JOBS};
use super::options::Options;
use super::payload::{LINUX_FILES, Payload, gather_linux};
use super::race::Race;

#[derive(Default)]
pub struct Peers {
    pub firecracker: Option<Firecracker>,
    pub cloud_hypervisor: Option<CloudHypervisor>,
}

/// What the real programs run from. Ramet's warmed snapshot is [`WARMED`].
pub struct JobSources {
    pub image: String,
    pub booted: Peers,
    pub warmed: Peers,
}

/// Everyone in this run.
pub struct Contenders {
    pub scratch: PathBuf,
    pub ramet: Option<Ramet>,
    pub peers: Peers,
    /// The peers with a Linux guest, where this host can run one. Ramet's is [`LINUX`].
    pub linux: Option<Peers>,
    pub jobs: Option<JobSources>,
    floor: Floor,
}

impl Peers {
    fn prepare(options: &Options, payload: &Payload, scratch: &Path) -> Result<Self> {
        let folder = || tempfile::tempdir_in(scratch).map(TempDir::keep);
        let firecracker = |binary| Firecracker::prepare(binary, payload, folder()?);
        let cloud_hypervisor = |binary| CloudHypervisor::prepare(binary, payload, folder()?);
        Ok(Self {
            firecracker: (options.firecracker.as_deref().map(firecracker).transpose())
                .context("cannot prepare Firecracker")?,
            cloud_hypervisor: (options
                .cloud_hypervisor
                .as_deref()
                .map(cloud_hypervisor)
                .transpose())
            .context("cannot prepare Cloud Hypervisor")?,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Contender> {
        let firecracker = self.firecracker.iter().map(|peer| peer as &dyn Contender);
        firecracker.chain(self.cloud_hypervisor.iter().map(|peer| peer as &dyn Contender))
    }
}

impl Contenders {
    pub fn prepare(options: &Options, scratch: &Path) -> Result<Self> {
        let probe = Payload::probe(scratch)?;
        let ramet = (!options.no_ramet)
            .then(|| Ramet::prepare(options.ramet.as_deref(), &probe, scratch.join("ramet")));
        let ramet = ramet.transpose().context("cannot prepare Ramet")?;
        let linux =
            ramet.as_ref().filter(|_| options.wants_linux() && has_hardware_virtualization());
        let jobs =
            ramet.as_ref().zip(options.jobs.as_deref().filter(|_| has_hardware_virtualization()));
        let contenders = Self {
            scratch: scratch.to_owned(),
            peers: Peers::prepare(options, &probe, scratch)?,
            linux: linux.map(|ramet| prepare_linux(options, ramet, scratch)).transpose()?,
            jobs: jobs
                .map(|(ramet, folder)| prepare_jobs(options, ramet, folder, scratch))
                .transpose()?,
            floor: Floor::prepare(tempfile::tempdir_in(scratch)?.keep())
                .context("cannot prepare the floor")?,
            ramet,
        };
        // Otherwise the snapshots would be written back while someone is on the clock.
        rustix::fs::syncfs(fs::File::open(scratch)?)?;
        Ok(contenders)
    }

    /// A race whose first round finds nothing that an earlier one has taught Ramet.
    pub fn race(&self) -> Result<Race<'_>> {
        if let Some(ramet) = &self.ramet {
            ramet.forget_hints(BASE)?;
        }
        Ok(Race::default())
    }

    pub fn supporting(&self, mode: Mode) -> impl Iterator<Item = &dyn Contender> {
        let ramet = self.ramet.iter().map(|ramet| ramet as &dyn Contender);
        let all = ramet.chain(self.peers.iter()).chain([&self.floor as &dyn Contender]);
        all.filter(move |contender| contender.supports(mode))
    }
}

fn prepare_linux(options: &Options, ramet: &Ramet, scratch: &Path) -> Result<Peers> {
    let folder = options.linux.as_deref().unwrap_or(scratch);
    if options.linux.is_none() {
        gather_linux(&ramet.api, folder)?;
    }
    let [.., snapshot] = LINUX_FILES.map(|name| folder.join(name));
    ramet.api.import(&LINUX.parse()?, false, &mut fs::File::open(snapshot)?)?;
    Peers::prepare(options, &Payload::linux(folder), scratch)
}

fn prepare_jobs(
    options: &Options,
    ramet: &Ramet,
    folder: &Path,
    scratch: &Path,
) -> Result<JobSources> {
    let folder = &std::path::absolute(folder)?;
    jobs::gather(folder, &ramet.api.config().cache_folder())?;
    let booted = Peers::prepare(options, &jobs::payload(folder, &["nothing"]), scratch)?;

    let image = jobs::image(folder).display().to_string();
    let vm = ramet.boot_image(&image)?;
    let mut warmed = Peers::default();
    if options.wants("jobs-warmed") {
        warmed = Peers::prepare(options, &jobs::payload(folder, &JOBS), scratch)?;
        JOBS.iter().try_for_each(|job| vm.run_job(job))?;
        vm.save(WARMED)?;
    }
    drop(vm);
    let start = Instant::now();
    ramet.output(&["run", &image, "--", "true"])?;
    println!("With its image unpacked, Ramet built the template in {:.1?}.\n", start.elapsed());
    Ok(JobSources { image, booted, warmed })
}
