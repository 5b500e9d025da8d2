//! One cgroup for each VM, under one parent for each home folder, on cgroup v2 or v1.

mod leaf;
mod parent;

use std::io;
use std::path::Path;

pub use leaf::{Entrance, Leaf};
pub use parent::Parent;

use crate::Result;
use crate::error::Context;

fn write(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let (path, value) = (folder.join(file), value.to_string());
    let write = || io::Write::write_all(&mut open(&path)?, value.as_bytes());
    write().cannot(format_args!("write {value:?} to {}", path.display()))
}

fn open(path: &Path) -> io::Result<std::fs::File> {
    std::fs::File::options().write(true).open(path)
}

fn read(folder: &Path, file: &str) -> Result<String> {
    let path = folder.join(file);
    let text = std::fs::read_to_string(&path).cannot(format_args!("read {}", path.display()))?;
    Ok(text.trim().into())
}

/// Returns whether the folder is new.
fn make(folder: &Path) -> Result<bool> {
    match std::fs::create_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        other => other.map(|()| true).cannot(format_args!("create cgroup {}", folder.display())),
    }
}
