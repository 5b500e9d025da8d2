//! Downloads and unpacks Debian packages as a plain user. apt checks their signatures.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Error, Result, cannot, program};

/// The series that Ramet is tested with.
const PREFERRED: [u32; 2] = [6, 12];

pub struct Apt<'a> {
    scratch: &'a Path,
    progress: &'a dyn Fn(&str),
    /// Empty while the system's package lists are in use.
    options: Vec<OsString>,
}

impl<'a> Apt<'a> {
    pub fn new(scratch: &'a Path, progress: &'a dyn Fn(&str)) -> Self {
        Self { scratch, progress, options: Vec::new() }
    }

    /// Returns the folder that the cloud kernel's package was unpacked into.
    pub fn cloud_kernel(&mut self) -> Result<PathBuf> {
        self.with_usable_lists(|apt| {
            let names =
                program::output(apt.command("apt-cache").args(["pkgnames", "linux-image-"]))?;
            let missing = || Error::Missing("apt offers no cloud kernel".into());
            apt.unpack(best_kernel(&names).ok_or_else(missing)?)
        })
    }

    pub fn busybox(&mut self) -> Result<PathBuf> {
        self.with_usable_lists(|apt| apt.unpack("busybox-static"))
    }

    /// The system's lists may be empty or stale, and only root can update them.
    fn with_usable_lists(&mut self, get: impl Fn(&Self) -> Result<PathBuf>) -> Result<PathBuf> {
        let first = get(self);
        if first.is_ok() || !self.options.is_empty() || program::find("apt-get").next().is_none() {
            return first;
        }
        (self.progress)("fetching package lists");
        for (setting, name) in [("-oDir::State::Lists=", "lists"), ("-oDir::Cache=", "cache")] {
            let folder = self.scratch.join(name);
            fs::create_dir_all(folder.join("partial")).map_err(cannot("create", &folder))?;
            self.options.push([setting.as_ref(), folder.as_os_str()].into_iter().collect());
        }
        program::output(self.command("apt-get").arg("update"))?;
        get(self)
    }

    fn unpack(&self, package: &str) -> Result<PathBuf> {
        (self.progress)(&format!("downloading {package}"));
        let folder =
            tempfile::tempdir_in(self.scratch).map_err(cannot("write in", self.scratch))?;
        let folder = folder.keep();
        program::output(self.command("apt-get").args(["download", package]).current_dir(&folder))?;
        let missing = || Error::Missing(format!("apt downloaded nothing for {package}"));
        let archive = fs::read_dir(&folder)?.next().ok_or_else(missing)??.path();
        (self.progress)(&format!("unpacking {package}"));
        let root = folder.join("root");
        program::output(Command::new("dpkg-deb").arg("--extract").args([&archive, &root]))?;
        Ok(root)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(["-oAcquire::http::Timeout=30", "-oAcquire::Languages=none"])
            .args(&self.options);
        command
    }
}

/// The newest of the preferred series, else the newest of all. Meta-packages have short versions.
fn best_kernel(names: &str) -> Option<&str> {
    let ranked = names.lines().filter_map(|name| {
        let version = name.strip_prefix("linux-image-")?.strip_suffix("-cloud-amd64")?;
        let numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
        let numbers: Vec<u32> = numbers.collect();
        (numbers.len() >= 3).then(|| (numbers.starts_with(&PREFERRED), numbers, name))
    });
    ranked.max().map(|(.., name)| name)
}

#[cfg(test)]
mod tests {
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
            assert_eq!(super::best_kernel(&names[first..].join("\n")), expected);
        }
    }
}
