//! Keeps hold of the `ramet` binary, so that this process goes on starting the same build after an
//! upgrade has replaced or removed the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use rustix::fs::{Mode, OFlags};

/// By the name that the configuration gives. The build of this library cannot change while the
/// process lives, so neither should the build that it talks to.
static PINNED: Mutex<BTreeMap<PathBuf, Binary>> = Mutex::new(BTreeMap::new());

/// A path to the build that `name` stood for when this process first asked.
pub fn pin(name: &Path) -> io::Result<PathBuf> {
    let mut pinned = PINNED.lock().expect("no holder panics");
    if !pinned.contains_key(name) {
        pinned.insert(name.into(), Binary::open(name)?);
    }
    pinned[name].path()
}

/// A command that runs the pinned build in `role`.
pub fn command(name: &Path, role: &str) -> io::Result<Command> {
    let mut command = Command::new(pin(name)?);
    command.arg0(name).arg(role);
    Ok(command)
}

struct Binary {
    original_path: PathBuf,
    file: File,
}

impl Binary {
    fn open(name: &Path) -> io::Result<Self> {
        let open = |path: &Path| {
            rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(File::from)
        };
        // The running program may have been replaced already.
        if std::env::current_exe().is_ok_and(|running| running == name) {
            let file = open(Path::new("/proc/self/exe"))?;
            return Ok(Self { original_path: name.into(), file });
        }
        let original_path = which::which(name).map_err(io::Error::other)?;
        Ok(Self { file: open(&original_path)?, original_path })
    }

    /// The original path for as long as it leads to this file, since that is what `ps` should show.
    /// After that, a path through `/proc` that other processes of this user can open too.
    fn path(&self) -> io::Result<PathBuf> {
        let pinned = self.file.metadata()?;
        let is_in_place = self
            .original_path
            .metadata()
            .is_ok_and(|current| (current.dev(), current.ino()) == (pinned.dev(), pinned.ino()));
        if is_in_place {
            return Ok(self.original_path.clone());
        }
        let process = Path::new("/proc/self").canonicalize()?;
        Ok(process.join(format!("fd/{}", self.file.as_raw_fd())))
    }
}
