//! One virtqueue, and the requests on it.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ramet_memory::{DirtyBitmapSlice, GuestMemory, Ram};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

/// The driver broke a rule. The device does nothing more until it is reset.
#[derive(Debug)]
pub struct Broken {
    pub cause: String,
}

impl Broken {
    pub fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string() }
    }
}

impl<E: std::error::Error> From<E> for Broken {
    fn from(cause: E) -> Self {
        Self::new(cause)
    }
}

/// What a device did with a request.
pub enum Served {
    /// It is finished, and this many bytes were written into it.
    Wrote(usize),
    /// It stays at the head of the queue, to be served again later.
    Deferred,
}

pub type Reader<'a> = virtio_queue::Reader<'a, DirtyBitmapSlice<'a>>;
pub type Writer<'a> = virtio_queue::Writer<'a, DirtyBitmapSlice<'a>>;

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct Fields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved(#[serde(with = "Fields")] pub QueueState);

pub struct Queue {
    pub(super) ring: virtio_queue::Queue,
    ram: Arc<Ram>,
    /// Whether buffers were used that the driver has not been told of.
    pub(super) needs_interrupt: bool,
}

/// A chain of descriptors: what the driver wrote, then room for the answer.
pub struct Request<'a> {
    chain: DescriptorChain<&'a GuestMemory>,
    pub ram: &'a Ram,
}

impl<'a> Request<'a> {
    pub fn reader(&self) -> Result<Reader<'a>, Broken> {
        Ok(Reader::new(self.ram.guest(), self.chain.clone())?)
    }

    pub fn writer(&self) -> Result<Writer<'a>, Broken> {
        Ok(Writer::new(self.ram.guest(), self.chain.clone())?)
    }

    /// The guest-physical range of each descriptor, unchecked.
    pub fn ranges(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        let chain = self.chain.clone();
        chain.map(|part| part.addr().0..part.addr().0.saturating_add(part.len().into()))
    }
}

impl Queue {
    pub(super) fn new(size: u16, ram: Arc<Ram>) -> Self {
        let ring = virtio_queue::Queue::new(size).expect("sizes are powers of two");
        Self { ring, ram, needs_interrupt: false }
    }

    /// Hands the next request to `serve`, which returns how many bytes it wrote into it.
    /// Returns false if there is none, and the driver will then notify when there is.
    pub fn serve_one(
        &mut self,
        serve: impl FnOnce(Request) -> Result<usize, Broken>,
    ) -> Result<bool, Broken> {
        self.offer_next(|request| serve(request).map(Served::Wrote))
    }

    /// Serves at most a queue's worth, and returns how many. A driver that adds more meanwhile
    /// notifies again, so it cannot keep a thread here.
    pub fn serve_all(
        &mut self,
        mut serve: impl FnMut(Request) -> Result<usize, Broken>,
    ) -> Result<u16, Broken> {
        self.serve_until_deferred(|request| serve(request).map(Served::Wrote))
    }

    /// Like [`Self::serve_all`], for a device that may have to put a request off.
    pub fn serve_until_deferred(
        &mut self,
        mut serve: impl FnMut(Request) -> Result<Served, Broken>,
    ) -> Result<u16, Broken> {
        let mut count = 0;
        while count < self.ring.size() && self.offer_next(&mut serve)? {
            count += 1;
        }
        Ok(count)
    }

    /// Returns whether a request was finished.
    fn offer_next(
        &mut self,
        serve: impl FnOnce(Request) -> Result<Served, Broken>,
    ) -> Result<bool, Broken> {
        let memory = self.ram.guest();
        if !self.ring.ready() {
            return Ok(false);
        }
        let mut chain = self.ring.iter(memory)?.next();
        if chain.is_none() && self.ring.enable_notification(memory)? {
            chain = self.ring.iter(memory)?.next();
        }
        let Some(chain) = chain else { return Ok(false) };
        // The specification's limit, which an indirect table would get around.
        if chain.clone().nth(self.ring.max_size().into()).is_some() {
            return Err(Broken::new("a descriptor chain is longer than its queue"));
        }
        let head = chain.head_index();
        let Served::Wrote(written) = serve(Request { chain, ram: &self.ram })? else {
            self.ring.go_to_previous_position();
            return Ok(false);
        };
        self.ring.add_used(memory, head, written.try_into()?)?;
        self.needs_interrupt = true;
        Ok(true)
    }

    /// Asks the driver not to notify: the device has no use for more buffers yet.
    pub fn quiet(&mut self) -> Result<(), Broken> {
        if self.ring.ready() {
            self.ring.disable_notification(self.ram.guest())?;
        }
        Ok(())
    }

    pub(super) fn take_interrupt(&mut self) -> bool {
        if !std::mem::take(&mut self.needs_interrupt) {
            return false;
        }
        // The driver clears its flag and then looks at the used ring, so we do the reverse.
        fence(Ordering::SeqCst);
        let flags = GuestAddress(self.ring.avail_ring());
        let flags = self.ram.guest().load::<u16>(flags, Ordering::Relaxed);
        flags.is_ok_and(|flags| u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0)
    }
}
