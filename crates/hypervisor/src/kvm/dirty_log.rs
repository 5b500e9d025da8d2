//! KVM's log of the pages that vCPUs write.
//!
//! Reading it clears nothing. So a page that is written again and again faults only once, and stays
//! in the log until it is cleared by name.

use kvm_bindings::{
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE, kvm_clear_dirty_log,
    kvm_enable_cap,
};
use kvm_ioctls::VmFd;
use ramet_memory::{PageSet, Span};
use ramet_snapshot::bytes_in;
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::error::refused;
use super::ioctls::KVM_CLEAR_DIRTY_LOG;
use crate::Result;

const BITS: u64 = u64::BITS as u64;

/// Comes before any slot is logged.
pub fn keep_entries(vm: &VmFd) -> Result<()> {
    let args = [KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE.into(), 0, 0, 0];
    let manual =
        kvm_enable_cap { cap: KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, args, ..Default::default() };
    vm.enable_cap(&manual).map_err(refused("keep a dirty log"))
}

pub fn read(vm: &VmFd, slots: &[Span]) -> Result<Vec<u64>> {
    let mut written = Vec::new();
    for (slot, span) in (0..).zip(slots) {
        let size = bytes_in(span.pages.end - span.pages.start);
        let words = vm.get_dirty_log(slot, size).map_err(refused("read the dirty log"))?;
        for (index, mut word) in (0..).zip(words) {
            let first = span.pages.start + index * BITS;
            while word != 0 {
                written.push(first + u64::from(word.trailing_zeros()));
                word &= word - 1;
            }
        }
    }
    Ok(written)
}

pub fn clear(vm: &VmFd, slots: &[Span], pages: &PageSet) -> Result<()> {
    for (slot, span) in (0..).zip(slots) {
        let count = u32::try_from(span.pages.end - span.pages.start).expect("RAM is under 16 TiB");
        let mut words = vec![0u64; count.div_ceil(u64::BITS) as usize];
        for page in pages.ranges().flatten().filter(|page| span.pages.contains(page)) {
            let bit = page - span.pages.start;
            words[usize::try_from(bit / BITS).expect("as above")] |= 1 << (bit % BITS);
        }
        let mut request = kvm_clear_dirty_log { slot, num_pages: count, ..Default::default() };
        request.__bindgen_anon_1.dirty_bitmap = words.as_mut_ptr().cast();
        // SAFETY: KVM reads `request`, and a bit for each of the slot's pages, which `words` has.
        if unsafe { ioctl_with_ref(vm, KVM_CLEAR_DIRTY_LOG(), &request) } != 0 {
            return Err(refused("clear the dirty log")(kvm_ioctls::Error::last()));
        }
    }
    Ok(())
}
