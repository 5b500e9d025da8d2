//! The files of the cgroup file system.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::error::{Error, Result};

/// For `map_err`.
pub fn cannot(action: impl ToString, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::File { action: action.to_string(), path: path.into(), source }
}

pub fn write(folder: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = folder.join(file);
    let value = value.to_string();
    let written = open_to_write(&path).and_then(|mut file| file.write_all(value.as_bytes()));
    written.map_err(|source| cannot(format_args!("write {value:?} to"), &path)(source))
}

pub fn open_to_write(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

pub fn read(folder: &Path, file: &str) -> Result<String> {
    let path = folder.join(file);
    let text = std::fs::read_to_string(&path).map_err(cannot("read", &path))?;
    Ok(text.trim().into())
}

/// Returns whether the folder is new.
pub fn make_folder(folder: &Path) -> Result<bool> {
    match std::fs::create_dir(folder) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(cannot("create cgroup", folder)(error)),
    }
}

/// Whether a list such as `cgroup.controllers` has `name`.
pub fn lists(controllers: &str, name: &str) -> bool {
    controllers.split_whitespace().any(|controller| controller == name)
}
