//! Downloads and unpacks Debian packages as a plain user. apt checks their signatures.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Error, Result, cannot};
use crate::program;

/// The series that Ramet is tested with.
const PREFERRED: [u32; 2] = [6, 12];
/// apt's options for the folders that fresh lists need, and their names in the scratch folder.
const FRESH_FOLDERS: [(&str, &str); 2] =
    [("-oDir::State::Lists=", "lists"), ("-oDir::Cache=", "cache")];

/// Where apt looks packages up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lists {
    /// They may be empty or stale, and only root can update them.
    System,
    /// Fetched into the scratch folder when they are first needed.
    Fresh,
}

pub struct Apt<'a> {
    scratch: &'a Path,
    progress: &'a dyn Fn(&str),
    has_fresh_lists: bool,
}

impl<'a> Apt<'a> {
    pub fn new(scratch: &'a Path, progress: &'a dyn Fn(&str)) -> Self {
        Self { scratch, progress, has_fresh_lists: false }
    }

    /// Returns the folder that the cloud kernel's package was unpacked into.
    pub fn cloud_kernel(&mut self) -> Result<PathBuf> {
        let order = order_for_kernel(&self.kernel_names(Lists::System).unwrap_or_default());
        self.try_in_order(order, |apt, lists| {
            let names = apt.kernel_names(lists)?;
            let missing = || Error::NoPackage("cloud kernel".into());
            apt.unpack(best_kernel(&names).ok_or_else(missing)?, lists)
        })
    }

    /// Returns the folder that the static BusyBox's package was unpacked into.
    pub fn busybox(&mut self) -> Result<PathBuf> {
        let order = [Lists::System, Lists::Fresh];
        self.try_in_order(order, |apt, lists| apt.unpack("busybox-static", lists))
    }

    fn try_in_order(
        &mut self,
        [first, second]: [Lists; 2],
        get: impl Fn(&Self, Lists) -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let mut attempt = |lists| {
            if lists == Lists::Fresh && !self.has_fresh_lists {
                self.fetch_lists()?;
            }
            get(self, lists)
        };
        attempt(first).or_else(|_| attempt(second))
    }

    fn fetch_lists(&mut self) -> Result<()> {
        (self.progress)("fetching package lists");
        for (_, name) in FRESH_FOLDERS {
            let folder = self.scratch.join(name);
            fs::create_dir_all(folder.join("partial")).map_err(cannot("create", &folder))?;
        }
        program::output(self.command("apt-get", Lists::Fresh).arg("update"))?;
        self.has_fresh_lists = true;
        Ok(())
    }

    fn kernel_names(&self, lists: Lists) -> Result<String> {
        program::output(self.command("apt-cache", lists).args(["pkgnames", "linux-image-"]))
    }

    fn unpack(&self, package: &str, lists: Lists) -> Result<PathBuf> {
        (self.progress)(&format!("downloading {package}"));
        let folder =
            tempfile::tempdir_in(self.scratch).map_err(cannot("write in", self.scratch))?;
        let folder = folder.keep();
        let mut download = self.command("apt-get", lists);
        program::output(download.args(["download", package]).current_dir(&folder))?;
        let Some(archive) = fs::read_dir(&folder)?.next() else {
            return Err(Error::NoPackage(package.into()));
        };
        (self.progress)(&format!("unpacking {package}"));
        let root = folder.join("root");
        program::output(Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(&root))?;
        Ok(root)
    }

    fn command(&self, program: &str, lists: Lists) -> Command {
        let mut command = Command::new(program);
        command.args(["-oAcquire::http::Timeout=30", "-oAcquire::Languages=none"]);
        if lists == Lists::Fresh {
            for (setting, name) in FRESH_FOLDERS {
                let mut option = OsString::from(setting);
                option.push(self.scratch.join(name));
                command.arg(option);
            }
        }
        command
    }
}

/// The system's lists may be older than the preferred series. The kernel is cached for good, so an
/// older one is taken only if fresh lists cannot be had.
fn order_for_kernel(system_names: &str) -> [Lists; 2] {
    let mut versions = system_names.lines().filter_map(cloud_kernel_version);
    if versions.any(|version| version.starts_with(&PREFERRED)) {
        [Lists::System, Lists::Fresh]
    } else {
        [Lists::Fresh, Lists::System]
    }
}

/// The newest of the preferred series, else the newest of all.
fn best_kernel(names: &str) -> Option<&str> {
    let ranked = names.lines().filter_map(|name| {
        let version = cloud_kernel_version(name)?;
        Some((version.starts_with(&PREFERRED), version, name))
    });
    ranked.max().map(|(.., name)| name)
}

/// None for other packages, and for meta-packages, whose versions are short.
fn cloud_kernel_version(package: &str) -> Option<Vec<u32>> {
    let version = package.strip_prefix("linux-image-")?.strip_suffix("-cloud-amd64")?;
    let parts = version.split(|c: char| !c.is_ascii_digit());
    let numbers: Vec<u32> = parts.filter_map(|part| part.parse().ok()).collect();
    (numbers.len() >= 3).then_some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_that_lack_the_tested_series_are_refreshed_first() {
        assert_eq!(order_for_kernel("linux-image-6.1.0-48-cloud-amd64")[0], Lists::Fresh);
        assert_eq!(order_for_kernel("linux-image-6.12.9+deb12-cloud-amd64")[0], Lists::System);
    }

    #[test]
    fn the_newest_real_cloud_kernel_of_the_tested_series_wins() {
        let names = [
            "linux-image-6.12.100+deb12-cloud-amd64",
            "linux-image-6.12.99+deb12-cloud-amd64",
            "linux-image-6.16.3+deb13-cloud-amd64",
            "linux-image-6.1.0-60-cloud-amd64",
            "linux-image-6.12-cloud-amd64",
            "linux-image-6.12.101+deb12-cloud-amd64-dbg",
            "linux-image-6.12.101+deb12-amd64",
        ];
        for first in 0..5 {
            let expected = (first < 4).then_some(names[first]);
            assert_eq!(best_kernel(&names[first..].join("\n")), expected);
        }
    }
}
