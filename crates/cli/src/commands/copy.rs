//! `ramet cp`, and the copies that `ramet run` makes around its command.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::builder::{OsStringValueParser, TypedValueParser};
use ramet_manager::{Name, Ramet};

#[derive(clap::Args)]
pub struct Cp {
    /// PATH, VM:PATH, or - for a tar stream on stdin. FOLDER/. copies only the content
    source: OsString,
    /// PATH, VM:PATH, or - for a tar stream on stdout
    destination: OsString,
}

impl Cp {
    pub fn run(self, ramet: &Ramet) -> Result<()> {
        let source = &self.source;
        let destination = &self.destination;
        Ok(match (in_vm(source), in_vm(destination)) {
            (None, Some(_)) if source == "-" && io::stdin().is_terminal() => {
                bail!("pipe a tar archive in")
            }
            (Some(_), None) if destination == "-" && io::stdout().is_terminal() => {
                bail!("pipe the tar archive out")
            }
            (None, Some((vm, folder))) if source == "-" => {
                ramet.copy_tar_in(&mut io::stdin(), &vm, folder)
            }
            (Some((vm, path)), None) if destination == "-" => {
                ramet.copy_tar_out(&vm, path, &mut io::stdout())
            }
            (None, Some((vm, path))) => ramet.copy_in(source.as_ref(), &vm, path),
            (Some((vm, path)), None) => ramet.copy_out(&vm, path, destination.as_ref()),
            _ => {
                bail!("write one side as VM:PATH, and start a local path that has a colon with ./")
            }
        }?)
    }
}

fn in_vm(text: &OsStr) -> Option<(Name, &Path)> {
    let (vm, path) = split(text)?;
    Some((vm.to_str()?.parse().ok()?, path))
}

/// At the first colon, with something on each side.
fn split(text: &OsStr) -> Option<(&Path, &Path)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':').map(OsStr::from_bytes);
    let mut part = || parts.next().filter(|part| !part.is_empty()).map(Path::new);
    part().zip(part())
}

fn pair() -> impl TypedValueParser<Value = (PathBuf, PathBuf)> {
    OsStringValueParser::new().try_map(|text| {
        split(&text).map(|(from, to)| (from.into(), to.into())).context("write SRC:DST")
    })
}

#[derive(clap::Args)]
pub struct CopyFlags {
    /// Copy a file or a folder in before the command
    #[arg(long, value_name = "SRC:DST", value_parser = pair())]
    copy: Vec<(PathBuf, PathBuf)>,
    /// Copy a file or a folder out after the command, whatever its exit code
    #[arg(long, value_name = "SRC:DST", value_parser = pair())]
    copy_out: Vec<(PathBuf, PathBuf)>,
}

impl CopyFlags {
    pub fn any_in(&self) -> bool {
        !self.copy.is_empty()
    }

    pub fn any(&self) -> bool {
        self.any_in() || !self.copy_out.is_empty()
    }

    pub fn copy_in(&self, ramet: &Ramet, vm: &Name) -> Result<()> {
        Ok(self.copy.iter().try_for_each(|(from, to)| ramet.copy_in(from, vm, to))?)
    }

    /// Brings back all that it can, since the VM is about to go. Returns the exit code of a failure.
    pub fn copy_out(&self, ramet: &Ramet, vm: &Name) -> Option<u8> {
        let failures =
            self.copy_out.iter().filter_map(|(from, to)| ramet.copy_out(vm, from, to).err());
        failures.map(|error| crate::failure::report(&error.into())).max()
    }
}
