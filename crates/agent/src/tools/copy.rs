//! `pack SOURCE` and `unpack DESTINATION [SOURCE]`: the guest's half of `ramet cp`, on stdout and stdin.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

fn argument(index: usize) -> Option<PathBuf> {
    std::env::args_os().nth(index).map(PathBuf::from)
}

pub fn pack() -> io::Result<()> {
    // The standard handle would flush at every newline.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    ramet_files::pack(&argument(1).unwrap_or_default(), stdout)
}

pub fn unpack() -> io::Result<()> {
    let destination = argument(1).unwrap_or_default();
    // The guest trusts its own links, such as /lib.
    let destination = destination.canonicalize().unwrap_or(destination);
    ramet_files::unpack(io::stdin(), argument(2).as_deref(), &destination)
}
