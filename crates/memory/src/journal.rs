//! The pages that the VMM itself writes. Every checked access to RAM reports here.

use std::sync::{Mutex, MutexGuard, OnceLock};

use ramet_snapshot::PAGE;
use vm_memory::bitmap::{Bitmap, BitmapSlice, WithBitmapSlice};

use crate::page_set::PageSet;

/// It costs nothing until it is first read.
#[derive(Debug, Default)]
pub struct Journal(OnceLock<Mutex<PageSet>>);

/// The journal, for a slice of RAM that starts `offset` bytes in.
#[derive(Clone, Copy, Debug)]
pub struct DirtyBitmapSlice<'a> {
    journal: &'a Journal,
    offset: usize,
}

impl Journal {
    /// The pages written since the last call.
    #[cfg_attr(windows, allow(dead_code, reason = "nothing rewinds there"))]
    pub fn take(&self) -> PageSet {
        std::mem::take(&mut lock(self.0.get_or_init(Mutex::default)))
    }
}

fn lock(pages: &Mutex<PageSet>) -> MutexGuard<'_, PageSet> {
    pages.lock().expect("no holder panics")
}

impl<'a> WithBitmapSlice<'a> for Journal {
    type S = DirtyBitmapSlice<'a>;
}

impl Bitmap for Journal {
    fn mark_dirty(&self, offset: usize, length: usize) {
        if let Some(pages) = self.0.get() {
            lock(pages).insert(offset as u64 / PAGE..((offset + length) as u64).div_ceil(PAGE));
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        self.0.get().is_some_and(|pages| lock(pages).contains(offset as u64 / PAGE))
    }

    fn slice_at(&self, offset: usize) -> DirtyBitmapSlice<'_> {
        DirtyBitmapSlice { journal: self, offset }
    }
}

impl WithBitmapSlice<'_> for DirtyBitmapSlice<'_> {
    type S = Self;
}

impl BitmapSlice for DirtyBitmapSlice<'_> {}

impl Bitmap for DirtyBitmapSlice<'_> {
    fn mark_dirty(&self, offset: usize, length: usize) {
        // An empty write may be just past the end of RAM.
        if length > 0 {
            self.journal.mark_dirty(self.offset + offset, length);
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        self.journal.dirty_at(self.offset + offset)
    }

    fn slice_at(&self, offset: usize) -> Self {
        Self { offset: self.offset + offset, ..*self }
    }
}
