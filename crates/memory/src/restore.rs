//! A request to make RAM from a snapshot. Each kind of host has its own way to run it.

use std::sync::Arc;

use ramet_snapshot::Chain;

use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::restore_mode::RestoreMode;

/// In `OnDemand` mode, this must run on a thread of its own before anything touches RAM. It returns
/// only when a page cannot be supplied, and the VM must then end.
pub type Pager = Box<dyn FnOnce() -> Error + Send>;

pub struct Restore {
    /// May be larger than what was captured. The rest is zero.
    pub layout: Layout,
    pub captured_pages: u64,
    pub chain: Arc<Chain>,
    /// For `Mmap`, the caller has checked with [`crate::check_mappable`] that this RAM can be mapped.
    pub mode: RestoreMode,
    /// In `Copy` mode, also allocates the pages that are zero.
    pub prefault: bool,
    /// Where the snapshot keeps its hint for this mode, open for reading and writing.
    #[cfg(target_os = "linux")]
    pub hint: Option<std::fs::File>,
}

impl Restore {
    pub(crate) fn check(&self) -> Result<()> {
        self.layout.check()?;
        let expected = self.captured_pages.min(self.layout.pages());
        match self.chain.layers().iter().find(|layer| layer.pages() > expected) {
            Some(layer) => {
                Err(Error::WrongSize { name: layer.name().into(), found: layer.pages(), expected })
            }
            None => Ok(()),
        }
    }
}
