//! What several commands do in the same way.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use ramet_manager::{Config, Ramet};

use crate::failure;
use crate::feedback;
use crate::log;

/// Opens the home folder for a command that shows its progress and its log on stderr.
pub fn open(config: Config) -> Result<Ramet> {
    #[expect(unsafe_code, reason = "a hint to the allocator")]
    // SAFETY: it changes only how many arenas there will be. A command's threads allocate too
    // little to repay mapping one each.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    log::start(log::Note, config.log.as_deref())?;
    Ok(Ramet::with_progress(config, feedback::progress())?)
}

/// Acts on each name, and goes on after a failure, as `rm` does. Returns the exit code.
pub fn for_each<N, T>(
    ramet: &Ramet,
    names: &[N],
    act: impl Fn(&Ramet, &N) -> ramet_manager::Result<T>,
) -> Result<u8> {
    let failures = names.iter().filter_map(|name| act(ramet, name).err());
    Ok(failures.map(|error| failure::report(&error.into())).max().unwrap_or(0))
}

/// A file appears whole or not at all, and only its owner can read it: an archive holds a guest's secrets.
pub fn write_file_or_stdout(
    file: &Path,
    write: impl FnOnce(&mut dyn Write) -> ramet_manager::Result<()>,
) -> Result<()> {
    let cannot = || format!("cannot write {}", file.display());
    if file == Path::new("-") {
        if io::stdout().is_terminal() {
            bail!("name a file for the archive, or pipe it out");
        }
        return Ok(write(&mut io::stdout())?);
    }
    // A pipe or a device is written to, and not replaced.
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(write(&mut std::fs::File::create(file).with_context(cannot)?)?);
    }
    let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let mut partial =
        tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file)).with_context(cannot)?;
    write(&mut partial)?;
    partial.as_file().sync_all().with_context(cannot)?;
    partial.persist(&file).map(drop).with_context(cannot)
}
