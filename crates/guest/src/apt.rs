//! Downloads the packages of Debian or Ubuntu as a plain user. apt checks their signatures.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::error::{Error, Result, cannot};
use crate::program;
use crate::release::Release;

/// The series that Ramet is tested with.
const PREFERRED: [u32; 2] = [6, 12];
const DEBIAN_FLAVOUR: &str = "-cloud-amd64";
const UBUNTU_FLAVOUR: &str = "-generic";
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

    /// Downloads the packages of the best kernel.
    pub fn kernel(&mut self) -> Result<Vec<PathBuf>> {
        let order = order_for_kernel(&self.kernel_names(Lists::System).unwrap_or_default());
        self.try_in_order(order, |apt, lists| apt.download_kernel(&apt.best_kernel(lists)?, lists))
    }

    /// Like [`Self::kernel`], with fresh lists. Nothing if they have none that is newer than `current`.
    pub fn kernel_newer_than(&mut self, current: Option<&Release>) -> Result<Option<Vec<PathBuf>>> {
        self.fetch_lists()?;
        let best = self.best_kernel(Lists::Fresh)?;
        let is_newer = current.is_none_or(|current| best.is_newer_than(current));
        is_newer.then(|| self.download_kernel(&best, Lists::Fresh)).transpose()
    }

    /// Downloads the static BusyBox's package.
    pub fn busybox(&mut self) -> Result<PathBuf> {
        let order = match self.has_fresh_lists {
            true => [Lists::Fresh, Lists::System],
            false => [Lists::System, Lists::Fresh],
        };
        self.try_in_order(order, |apt, lists| apt.download("busybox-static", lists))
    }

    fn try_in_order<T>(
        &mut self,
        [first, second]: [Lists; 2],
        get: impl Fn(&Self, Lists) -> Result<T>,
    ) -> Result<T> {
        let mut attempt = |lists| {
            if lists == Lists::Fresh && !self.has_fresh_lists {
                self.fetch_lists()?;
            }
            get(self, lists)
        };
        // The first failure says more: the second is often only that the lists are empty.
        attempt(first).or_else(|error| attempt(second).or(Err(error)))
    }

    fn fetch_lists(&mut self) -> Result<()> {
        (self.progress)("fetching package lists");
        for (_, name) in FRESH_FOLDERS {
            let folder = self.scratch.join(name);
            fs::create_dir_all(folder.join("partial")).map_err(cannot("create", &folder))?;
        }
        let updated = program::output(self.command("apt-get", Lists::Fresh).arg("update"));
        // One source that fails must not stop us, if the others have a kernel.
        if self.best_kernel(Lists::Fresh).is_err() {
            updated?;
        }
        self.has_fresh_lists = true;
        Ok(())
    }

    fn kernel_names(&self, lists: Lists) -> Result<String> {
        program::output(self.command("apt-cache", lists).args(["pkgnames", "linux-"]))
    }

    fn best_kernel(&self, lists: Lists) -> Result<Release> {
        best_kernel(&self.kernel_names(lists)?).ok_or(Error::NoPackage("kernel for guests".into()))
    }

    fn download_kernel(&self, release: &Release, lists: Lists) -> Result<Vec<PathBuf>> {
        packages_of(release).iter().map(|package| self.download(package, lists)).collect()
    }

    fn download(&self, package: &str, lists: Lists) -> Result<PathBuf> {
        (self.progress)(&format!("downloading {package}"));
        let folder =
            tempfile::tempdir_in(self.scratch).map_err(cannot("write in", self.scratch))?;
        let folder = folder.keep();
        let mut download = self.command("apt-get", lists);
        program::output(download.args(["download", package]).current_dir(&folder))?;
        let archive =
            fs::read_dir(&folder)?.next().ok_or_else(|| Error::NoPackage(package.into()))?;
        (self.progress)(&format!("unpacking {package}"));
        Ok(archive?.path())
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

/// The system's lists may be older than the preferred series, so another is taken from them only if
/// fresh lists cannot be had.
fn order_for_kernel(system_names: &str) -> [Lists; 2] {
    if best_kernel(system_names).is_some_and(|best| best.numbers().starts_with(&PREFERRED)) {
        [Lists::System, Lists::Fresh]
    } else {
        [Lists::Fresh, Lists::System]
    }
}

/// The newest of the preferred series, else the newest of all. `names` has a package on each line.
fn best_kernel(names: &str) -> Option<Release> {
    let names: HashSet<_> = names.lines().collect();
    let releases = names.iter().filter_map(|name| name.strip_prefix("linux-image-"));
    let is_usable = |release: &Release| {
        // The versions of meta-packages are short.
        release.numbers().len() >= 3
            && [DEBIAN_FLAVOUR, UBUNTU_FLAVOUR].iter().any(|flavour| release.0.ends_with(flavour))
            && packages_of(release).iter().all(|package| names.contains(package.as_str()))
    };
    let usable = releases.map(|release| Release(release.into())).filter(is_usable);
    usable.max_by_key(|release| (release.numbers().starts_with(&PREFERRED), release.numbers()))
}

fn packages_of(release: &Release) -> Vec<String> {
    let mut packages = vec![format!("linux-image-{release}")];
    if release.0.ends_with(UBUNTU_FLAVOUR) {
        packages.push(format!("linux-modules-{release}"));
    }
    packages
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
            let best = best_kernel(&names[first..].join("\n"));
            assert_eq!(best.map(|best| packages_of(&best).concat()).as_deref(), expected);
        }
    }

    #[test]
    fn on_ubuntu_the_newest_generic_kernel_that_has_its_modules_wins() {
        let names = "linux-image-generic linux-image-6.8.0-9-generic linux-modules-6.8.0-9-generic \
            linux-image-6.8.0-60-generic linux-modules-6.8.0-60-generic linux-image-6.8.0-61-generic \
            linux-image-unsigned-6.8.0-62-generic linux-image-6.8.0-1030-aws linux-modules-6.8.0-1030-aws";
        assert_eq!(
            packages_of(&best_kernel(&names.replace(' ', "\n")).unwrap()),
            ["linux-image-6.8.0-60-generic", "linux-modules-6.8.0-60-generic"]
        );
    }
}
