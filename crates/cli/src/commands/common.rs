//! What several commands do in the same way.

use anyhow::Result;
use ramet_manager::{Config, Ramet};

use crate::{log, output};

/// Opens the home folder for a command that shows its progress and its log on stderr.
pub fn open(config: Config) -> Result<Ramet> {
    #[expect(unsafe_code, reason = "a hint to the allocator")]
    // SAFETY: it changes only how many arenas there will be. A command's threads allocate too
    // little to repay mapping one each.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    log::start(log::Note, config.log.as_deref())?;
    Ok(Ramet::with_progress(config, output::progress())?)
}

/// Acts on each name, and goes on after a failure, as `rm` does. Returns the exit code.
pub fn for_each<N, T>(
    ramet: &Ramet,
    names: &[N],
    act: impl Fn(&Ramet, &N) -> ramet_manager::Result<T>,
) -> Result<u8> {
    let failures = names.iter().filter_map(|name| act(ramet, name).err());
    Ok(failures.map(|error| output::report(&error.into())).max().unwrap_or(0))
}
