//! The root disk. Requests are served on the vCPU that makes them: from the page cache, that is
//! quicker than waking another thread.
//!
//! A request that finds no room on the host, or a damaged layer, is left on the queue, and the disk
//! *stalls*. An I/O error would have the guest abort its journal, and lose its file system for good.

use std::io::{self, Read, Write};
use std::ops::Range;

use ramet_memory::DeviceAccess;
use ramet_snapshot::{PAGE, batches, bytes_in};
use virtio_bindings::virtio_blk::*;

use super::device::Device;
use super::queue::{Broken, Queue, Reader, Request, Served, Writer};
use crate::bus::Notifier;
use crate::disk::{Disk, DiskError};

const SECTOR: u64 = 512;
const SECTORS_PER_PAGE: u64 = PAGE / SECTOR;
const MAX_SEGMENTS: u32 = 64;
const MAX_SEGMENT: u32 = 64 << 10;
const MAX_TRANSFER: u64 = (MAX_SEGMENTS * MAX_SEGMENT) as u64;
/// One GiB.
const MAX_DISCARD_SECTORS: u32 = 1 << 21;

pub struct Block {
    pub disk: Disk,
    /// Why the request at the head of the queue cannot be served.
    stall: Option<DiskError>,
    notifier: Notifier,
    requests_served: u64,
}

/// Why a request was not carried out.
enum Failure {
    /// It is malformed, which the guest is told.
    Invalid,
    Unsupported,
    Disk(DiskError),
}

impl From<DiskError> for Failure {
    fn from(error: DiskError) -> Self {
        Self::Disk(error)
    }
}

/// The request's own buffers were too short.
impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Invalid
    }
}

impl Block {
    /// `notifier` is called when the disk stalls.
    pub fn new(disk: Disk, notifier: Notifier) -> Self {
        Self { disk, stall: None, notifier, requests_served: 0 }
    }

    pub fn stall(&self) -> Option<&DiskError> {
        self.stall.as_ref()
    }

    /// Shows whether the guest is making progress.
    pub fn requests_served(&self) -> u64 {
        self.requests_served
    }

    /// Serves what is on the queue, starting with a request that stalled the disk.
    pub fn retry(&mut self, queues: &mut [Queue]) -> Result<(), Broken> {
        self.stall = None;
        let served = queues[0].serve_until_deferred(|request| self.serve(&request))?;
        self.requests_served += u64::from(served);
        Ok(())
    }

    fn serve(&mut self, request: &Request) -> Result<Served, Broken> {
        let mut input = request.reader()?;
        let mut output = request.writer()?;
        let kind: u32 = input.read_obj()?;
        let _reserved: u32 = input.read_obj()?;
        let sector = input.read_obj()?;
        let data_bytes = output.available_bytes().checked_sub(1);
        let data_bytes = data_bytes.ok_or_else(|| Broken::new("a request has no status byte"))?;
        let mut status = output.split_at(data_bytes)?;
        let outcome = match kind {
            VIRTIO_BLK_T_IN => self.read(sector, &mut output),
            VIRTIO_BLK_T_OUT => self.write(sector, &mut input),
            VIRTIO_BLK_T_DISCARD => self.discard(&mut input),
            VIRTIO_BLK_T_FLUSH => self.disk.flush().map_err(Failure::Disk),
            _ => Err(Failure::Unsupported),
        };
        let code = match outcome {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
            Err(Failure::Invalid) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Disk(error @ DiskError::Overlay(_))) => {
                tracing::error!("{error}");
                VIRTIO_BLK_S_IOERR
            }
            Err(Failure::Disk(error)) => {
                self.stall = Some(error);
                return Ok(Served::Deferred);
            }
        };
        status.write_obj(u8::try_from(code)?)?;
        Ok(Served::Wrote(output.bytes_written() + 1))
    }

    fn read(&mut self, sector: u64, to: &mut Writer) -> Result<(), Failure> {
        for pages in batches(self.pages(sector, to.available_bytes() as u64, MAX_TRANSFER)?) {
            let mut buffer = vec![0; bytes_in(pages.end - pages.start)];
            self.disk.read(pages.start, &mut buffer)?;
            to.write_all(&buffer)?;
            self.disk.log_read(pages);
        }
        Ok(())
    }

    fn write(&mut self, sector: u64, from: &mut Reader) -> Result<(), Failure> {
        for pages in batches(self.pages(sector, from.available_bytes() as u64, MAX_TRANSFER)?) {
            let mut buffer = vec![0; bytes_in(pages.end - pages.start)];
            from.read_exact(&mut buffer)?;
            self.disk.write(pages.start, &buffer)?;
        }
        Ok(())
    }

    fn discard(&mut self, segment: &mut Reader) -> Result<(), Failure> {
        let sector = segment.read_obj()?;
        let sectors: u32 = segment.read_obj()?;
        let most = u64::from(MAX_DISCARD_SECTORS) * SECTOR;
        self.disk.discard(self.pages(sector, u64::from(sectors) * SECTOR, most)?);
        Ok(())
    }

    /// The disk's blocks are pages, so a request is for whole ones.
    fn pages(&self, sector: u64, bytes: u64, max_bytes: u64) -> Result<Range<u64>, Failure> {
        let first = sector / SECTORS_PER_PAGE;
        let valid = sector.is_multiple_of(SECTORS_PER_PAGE)
            && bytes.is_multiple_of(PAGE)
            && bytes <= max_bytes
            && first + bytes / PAGE <= self.disk.pages();
        valid.then(|| first..first + bytes / PAGE).ok_or(Failure::Invalid)
    }
}

impl Device for Block {
    const NAME: &'static str = "virtio-block";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
    const FEATURES: u64 = 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_FLUSH
        | 1 << VIRTIO_BLK_F_DISCARD;
    const QUEUE_SIZES: &'static [u16] = &[128];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = ();

    fn config(&self) -> Vec<u8> {
        const BLOCK_SIZE: u32 = 4096;
        const UNUSED: u32 = 0;
        let capacity = self.disk.pages() * SECTORS_PER_PAGE;
        let transfers = [MAX_SEGMENT, MAX_SEGMENTS, UNUSED, BLOCK_SIZE];
        let topology_and_queues = [UNUSED; 3];
        let one_aligned_discard = [MAX_DISCARD_SECTORS, 1, BLOCK_SIZE / 512];
        let fields = transfers.into_iter().chain(topology_and_queues).chain(one_aligned_discard);
        capacity.to_le_bytes().into_iter().chain(fields.flat_map(u32::to_le_bytes)).collect()
    }

    fn notify(&mut self, _: usize, queues: &mut [Queue]) -> Result<(), Broken> {
        // The VMM's loop tries again on a timer, which a guest cannot hurry.
        if self.stall.is_none() {
            self.retry(queues)?;
            if self.stall.is_some() {
                (self.notifier)();
            }
        }
        Ok(())
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {
        self.stall = None;
    }
}
