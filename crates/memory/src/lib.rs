//! Guest RAM: its layout, the three ways to restore it, and which of its pages have changed.
//!
//! RAM is an array of pages, numbered as in snapshots and contiguous in the host's address space.
//! A [`Layout`] says where in the guest's address space each part appears. A [`Ram`] is made with
//! its final mapping, and offers no way to change it.

mod blocks;
mod error;
#[cfg(any(target_os = "linux", feature = "fuzzing"))]
mod hint;
mod journal;
mod layout;
#[cfg(target_os = "linux")]
mod linux;
mod mapping;
mod page_set;
mod plan;
mod ram;
mod restore;
mod restore_mode;
mod runs;
#[cfg(windows)]
mod windows;

pub use error::{Error, Result};
#[cfg(feature = "fuzzing")]
pub use hint::Hint;
pub use journal::DirtyBitmapSlice;
pub use layout::{Attributes, GROWTH_STEP, Layout, LayoutError, MMIO_HOLE, Span, Zone};
#[cfg(target_os = "linux")]
pub use linux::{RamTracker, Restored, WorkingSet, check_userfaultfd};
#[cfg(target_os = "linux")]
pub use mapping::check_address_space;
pub use page_set::PageSet;
pub use plan::{COPY_BUDGET, MappingPlan};
pub use ram::{GuestMemory, Ram};
pub use restore::{Pager, Restore};
pub use restore_mode::{DeviceAccess, Fallback, RestoreMode, check_mappable};
#[cfg(windows)]
pub use windows::{RamTracker, Restored};
