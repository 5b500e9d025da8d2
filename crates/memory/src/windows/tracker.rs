//! Capturing RAM. Nothing tracks writes here, so the layer's writer finds the changes.
#![expect(unsafe_code, reason = "reads RAM in place while the guest is stopped")]

use std::io::Write;
use std::sync::Arc;

use ramet_snapshot::stream::{Baseline, PageWriter};

use crate::error::{Result, cannot};
use crate::ram::Ram;

#[derive(Debug)]
pub struct RamTracker {
    ram: Arc<Ram>,
}

impl RamTracker {
    pub fn new(ram: Arc<Ram>) -> Result<Self> {
        Ok(Self { ram })
    }

    /// Writes every page, since any may differ from the parent, whichever that is.
    ///
    /// # Safety
    /// No vCPU or device may run meanwhile.
    pub unsafe fn capture(&mut self, _: Baseline, to: impl Write) -> Result<()> {
        // SAFETY: the caller keeps all writers stopped.
        let bytes = unsafe { &*self.ram.mapping.raw_bytes(&(0..self.ram.layout().pages())) };
        let mut stream = PageWriter::new(to);
        let written = stream.write(0, bytes).and_then(|()| stream.finish());
        written.map_err(cannot("write the guest's memory"))
    }
}
