//! Makes a bundle from a distribution's packages, or from the host's own files.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::apt::Apt;
use crate::bundle::{APPLETS, BUSYBOX, Bundle, Files, KERNEL, NOTICES};
use crate::error::{Error, Result, cannot, read};
use crate::kernel::unpack_kernel;
use crate::modules::{self, ModuleTree};
use crate::package::{self, Package};
use crate::release::Release;
use crate::{busybox, compression, program};

const MODULE_FOLDERS: [&str; 2] = ["usr/lib/modules", "lib/modules"];
const BUSYBOX_PATHS: [&str; 2] = ["usr/bin/busybox", "bin/busybox"];

/// `paths` are one bundle, or the packages of one kernel. BusyBox is taken from those if it is among
/// them, and else from `previous`, from apt or from this machine.
pub fn from_files(paths: &[PathBuf], previous: Option<Bundle>, apt: &mut Apt) -> Result<Bundle> {
    let mut packages = Vec::new();
    for path in paths {
        let mut magic = Vec::new();
        let file = File::open(path);
        file.and_then(|file| file.take(8).read_to_end(&mut magic)).map_err(cannot("read", path))?;
        if magic.starts_with(compression::ZSTD) && paths.len() == 1 {
            return Bundle::read_file(path);
        }
        if magic != package::MAGIC {
            return Err(Error::UnknownFile(path.clone()));
        }
        packages.push(Package::read(path)?);
    }
    let mut files = packaged_kernel(&packages)?;
    files.extend(match (packaged_busybox(&packages), previous) {
        (Some(given), _) => given?,
        (None, Some(previous)) => busybox_of(previous),
        (None, None) => any_busybox(apt)?,
    });
    Bundle::new(files)
}

/// `paths` are the packages of one kernel, which apt has downloaded.
pub fn from_apt(paths: &[PathBuf], apt: &mut Apt) -> Result<Bundle> {
    let packages = paths.iter().map(|path| Package::read(path)).collect::<Result<Vec<_>>>()?;
    let mut files = packaged_kernel(&packages)?;
    files.extend(any_busybox(apt)?);
    Bundle::new(files)
}

/// The kernel that this machine is running.
pub fn from_this_machine(apt: &mut Apt) -> Result<Bundle> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let [merged, plain] = MODULE_FOLDERS.map(|folder| Path::new("/").join(folder).join(&release));
    let folder = if merged.exists() { merged } else { plain };
    let image = read(&folder.join("vmlinuz"))
        .or_else(|_| read(Path::new(&format!("/boot/vmlinuz-{release}"))))?;
    let mut paths = Vec::new();
    let note = |path: &Path, _: &_| {
        paths.push(path.to_owned());
        Ok(())
    };
    ramet_files::walk(&folder, note).map_err(cannot("list", &folder))?;
    let mut files = kernel_files(image, &ModuleTree::new(paths, &read)?)?;
    files.extend(any_busybox(apt)?);
    Bundle::new(files)
}

/// Debian has one package for a kernel. Ubuntu has one for the image, and one for the modules.
fn packaged_kernel(packages: &[Package]) -> Result<Files> {
    let all = || packages.iter().flat_map(|package| &package.files);
    let is_image = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"vmlinuz"))
    };
    let (_, image) = all().find(|(path, _)| is_image(path)).ok_or(Error::NoImage)?;
    let image = unpack_kernel(image.clone())?;

    // Only this very kernel's modules would load.
    let release = Release::of(&image).ok_or(Error::NoImage)?;
    let folders = MODULE_FOLDERS.map(|folder| Path::new(folder).join(&release.0));
    let is_module = |path: &PathBuf| folders.iter().any(|folder| path.starts_with(folder));
    let paths = all().map(|(path, _)| path.clone()).filter(is_module).collect();
    let read = |path: &Path| {
        let content = packages.iter().find_map(|package| package.files.get(path));
        Ok(content.expect("its path came from a package").clone())
    };
    let mut files = kernel_files(image, &ModuleTree::new(paths, &read)?)?;
    files.extend(packages.iter().flat_map(Package::notices));
    Ok(files)
}

fn kernel_files(image: Vec<u8>, tree: &ModuleTree) -> Result<Files> {
    let mut files = Files::from([(KERNEL.into(), unpack_kernel(image)?)]);
    for set in [modules::GUEST, modules::HOST] {
        for (order, (name, content)) in tree.select(&set)?.into_iter().enumerate() {
            files.insert(format!("{}/{order:02}-{name}.ko", set.folder), content);
        }
    }
    Ok(files)
}

/// Nothing if none of the packages is BusyBox's.
fn packaged_busybox(packages: &[Package]) -> Option<Result<Files>> {
    packages.iter().find_map(|package| {
        let binary = BUSYBOX_PATHS.iter().find_map(|path| package.files.get(Path::new(path)))?;
        Some(
            busybox::files(binary.clone())
                .map(|files| files.into_iter().chain(package.notices()).collect()),
        )
    })
}

fn busybox_of(bundle: Bundle) -> Files {
    let notices = format!("{NOTICES}/{BUSYBOX}");
    let is_wanted = |name: &str| [BUSYBOX, APPLETS].contains(&name) || name.starts_with(&notices);
    bundle.files.into_iter().filter(|(name, _)| is_wanted(name)).collect()
}

/// From apt, or else from this machine.
fn any_busybox(apt: &mut Apt) -> Result<Files> {
    let mut from_apt = || {
        let package = Package::read(&apt.busybox()?)?;
        packaged_busybox(&[package]).unwrap_or(Err(Error::NotStatic))
    };
    from_apt().or_else(|apt_error| {
        let mut candidates = ["busybox", "busybox.static"].into_iter().flat_map(program::find);
        let installed = candidates.find_map(|path| read(&path).and_then(busybox::files).ok());
        installed.ok_or(Error::NoBusyBox(apt_error.into()))
    })
}
