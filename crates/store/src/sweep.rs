//! Finds what the store no longer needs.
//!
//! It takes only what has a name of Ramet's own making, and is provably unwanted. The home folder
//! may hold other people's files, and what cannot be read may still be wanted.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ramet_core::{Id, Name, describe, found};

use crate::error::{Context, Error, Result};
use crate::folder::{Folder, names_in};
use crate::layers::is_layer_file;
use crate::manifest::MANIFEST;
use crate::spec::BootFiles;
use crate::staging::PREFIX;
use crate::store::Store;

/// A boot stores its kernel a moment before any record names it.
const BOOT_FILE_GRACE: Duration = Duration::from_secs(3600);
/// A file that has not been written for this long has lost its writer.
const PARTIAL_FILE_GRACE: Duration = Duration::from_secs(3600);
/// How the internal names of an image's disks and templates begin.
pub const IMAGE_KIND_PREFIX: &str = "image-";

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Mode {
    Repair,
    DryRun,
}

/// What a sweep has found so far.
#[derive(Debug)]
pub struct Report {
    pub mode: Mode,
    pub lines: Vec<String>,
}

impl Report {
    /// Notes a finding, and puts it right unless this is a dry run. A repair that fails is noted
    /// too, and stops no other.
    pub fn repair<E: std::error::Error>(
        &mut self,
        finding: impl std::fmt::Display,
        repair: impl FnOnce() -> std::result::Result<(), E>,
    ) {
        let failure = if self.mode == Mode::Repair { repair().err() } else { None };
        self.lines.push(match failure {
            None => finding.to_string(),
            Some(error) => format!("{finding}, and is kept: {}", describe(&error)),
        });
    }
}

/// A temporary folder whose owner has died. It stays locked for as long as this is held.
#[derive(Debug)]
pub struct Abandoned {
    pub path: PathBuf,
    lock: Option<Folder>,
}

impl Abandoned {
    pub fn delete(self, report: &mut Report) {
        let finding = format_args!("{}: left behind by a command that died", self.path.display());
        report.repair(finding, || match self.lock {
            Some(_) => found(std::fs::remove_dir_all(&self.path)).map(drop),
            None => found(std::fs::remove_file(&self.path)).map(drop),
        });
    }
}

pub fn abandoned_folders(store: &Store) -> Result<Vec<Abandoned>> {
    let tmp = &store.temporary.path;
    let mut abandoned = Vec::new();
    for name in names_in(tmp).cannot(format_args!("list {}", tmp.display()))? {
        let path = tmp.join(&name);
        let Ok(entry) = path.symlink_metadata() else { continue };
        if !entry.is_dir() && is_temporary_name(&name) {
            abandoned.push(Abandoned { path, lock: None });
        } else if entry.is_dir()
            && (is_temporary_name(&name) || is_version_1_staging(&name, &path))
            && let Ok(folder) = Folder::open(path.clone())
            && folder.try_lock().unwrap_or(false)
        {
            abandoned.push(Abandoned { path, lock: Some(folder) });
        }
    }
    Ok(abandoned)
}

fn is_temporary_name(name: &str) -> bool {
    let Some(rest) = name.strip_prefix(PREFIX) else { return false };
    Id::parse(rest).is_some() || rest.strip_prefix("lock").is_some_and(is_internal_name)
}

/// The first release gave its folders no prefix, so their contents have to be Ramet's too.
fn is_version_1_staging(name: &str, path: &Path) -> bool {
    let is_ours = |file: &String| {
        file == MANIFEST || file == "entry" || file.ends_with(".hint") || is_layer_file(file)
    };
    (Id::parse(name).is_some() || is_internal_name(name))
        && names_in(path).is_ok_and(|files| files.iter().all(is_ours))
}

fn is_internal_name(name: &str) -> bool {
    internal_name(name.to_owned()).is_some()
}

fn internal_name(name: String) -> Option<Name> {
    Name::try_from(name).ok().filter(|name| name.internal_kind().is_some())
}

/// Removes the templates that no `run` would take, and reports snapshots that are damaged.
/// `current_initrd` stands for this build's kernel and agent, where those are known.
///
/// Returns what the remaining snapshots boot from, or nothing if one of them cannot be read.
pub fn sweep_snapshots(
    store: &Store,
    current_initrd: Option<&Name>,
    report: &mut Report,
) -> Result<Option<Vec<BootFiles>>> {
    let mut needed = Some(Vec::new());
    for name in store.snapshots.names()? {
        let is_template =
            name.internal_kind().is_some_and(|kind| kind.starts_with(IMAGE_KIND_PREFIX));
        let opened = store.snapshot(&name).and_then(|snapshot| {
            snapshot.check_indexes()?;
            Ok(snapshot.manifest.spec.boot)
        });
        let remove = || store.snapshots.remove_if_there(&name);
        match opened {
            Ok(boot)
                if is_template
                    && current_initrd.is_some()
                    && boot.initrd.as_ref() != current_initrd =>
            {
                report.repair(
                    format_args!("template {name}: is for another kernel or agent"),
                    remove,
                );
            }
            Ok(boot) => {
                if let Some(needed) = &mut needed {
                    needed.push(boot);
                }
            }
            Err(Error::NotFound { .. }) => {}
            // It is built again from its image when it is next needed.
            Err(Error::Data { source, .. }) if is_template && source.is_damage() => {
                report.repair(format_args!("template {name}: is damaged"), remove);
            }
            Err(error) => {
                report
                    .lines
                    .push(format!("snapshot {name}: is damaged, and kept: {}", describe(&error)));
                needed = None;
            }
        }
    }
    Ok(needed)
}

/// Removes the kernels and initrds that are not `needed`.
pub fn sweep_boot_files(store: &Store, needed: &[BootFiles], report: &mut Report) -> Result<()> {
    let files = &store.boot_files;
    let names = names_in(&files.path).cannot(format_args!("list {}", files.path.display()))?;
    for name in names.into_iter().filter_map(internal_name) {
        let is_needed = needed.iter().flat_map(BootFiles::names).any(|needed| *needed == name);
        if !is_needed && files.age(&name).is_some_and(|age| age > BOOT_FILE_GRACE) {
            let finding = format_args!("{}/{name}: nothing boots from it", files.path.display());
            report.repair(finding, || files.remove(&name));
        }
    }
    Ok(())
}

/// Removes the drafts that killed commands left. They have names only on a file system that cannot
/// make a file without one, such as overlayfs before Linux 6.10.
pub fn sweep_partial_files(store: &Store, report: &mut Report) -> Result<()> {
    let snapshots = store.snapshots.names()?.into_iter();
    let snapshots = snapshots.map(|name| store.snapshots.path.join(name.as_str()));
    for folder in snapshots.chain([store.boot_files.path.clone()]) {
        let names = names_in(&folder).unwrap_or_default();
        for name in names.iter().filter(|name| ramet_files::is_temporary_name(name.as_ref())) {
            let path = folder.join(name);
            let modified = path.metadata().and_then(|status| status.modified());
            if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > PARTIAL_FILE_GRACE)) {
                let finding =
                    format_args!("{}: left behind by a command that died", path.display());
                report.repair(finding, || std::fs::remove_file(&path));
            }
        }
    }
    Ok(())
}
