//! The root disk. Requests are served on the vCPU that makes them: from the page cache, that is
//! quicker than waking another thread.

use std::io::{self, Read, Write};
use std::ops::Range;

use ramet_memory::DeviceAccess;
use ramet_snapshot::{PAGE, batches, bytes_in};
use virtio_bindings::virtio_blk::*;

use super::queue::{Reader, Request, Writer};
use super::{Broken, Device, Queue};
use crate::Disk;

const SECTORS_PER_PAGE: u64 = PAGE / 512;
const MAX_SEGMENTS: u32 = 64;
const MAX_SEGMENT: u32 = 64 << 10;

pub struct Block {
    pub disk: Disk,
}

impl Block {
    fn serve(&mut self, request: &Request) -> Result<usize, Broken> {
        let (mut input, mut output) = (request.reader()?, request.writer()?);
        let (kind, _reserved): (u32, u32) = (input.read_obj()?, input.read_obj()?);
        let sector = input.read_obj()?;
        let mut status = output.split_at(output.available_bytes().checked_sub(1).ok_or(Broken)?)?;
        let verdict =
            |result: io::Result<()>| result.map_or(VIRTIO_BLK_S_IOERR, |()| VIRTIO_BLK_S_OK);
        let code = match kind {
            VIRTIO_BLK_T_IN => verdict(self.read(sector, &mut output)),
            VIRTIO_BLK_T_OUT => verdict(self.write(sector, &mut input)),
            VIRTIO_BLK_T_FLUSH => verdict(self.disk.flush()),
            _ => VIRTIO_BLK_S_UNSUPP,
        };
        status.write_obj(u8::try_from(code)?)?;
        Ok(output.bytes_written() + 1)
    }

    fn read(&self, sector: u64, to: &mut Writer) -> io::Result<()> {
        batches(self.pages(sector, to.available_bytes())?).try_for_each(|pages| {
            let mut buffer = vec![0; bytes_in(pages.end - pages.start)];
            self.disk.read(pages.start, &mut buffer).map_err(io::Error::other)?;
            to.write_all(&buffer)
        })
    }

    fn write(&mut self, sector: u64, from: &mut Reader) -> io::Result<()> {
        batches(self.pages(sector, from.available_bytes())?).try_for_each(|pages| {
            let mut buffer = vec![0; bytes_in(pages.end - pages.start)];
            from.read_exact(&mut buffer)?;
            self.disk.write(pages.start, &buffer)
        })
    }

    /// The disk's blocks are pages, so a request is for whole ones.
    fn pages(&self, sector: u64, bytes: usize) -> io::Result<Range<u64>> {
        let (first, bytes) = (sector / SECTORS_PER_PAGE, bytes as u64);
        let valid = sector.is_multiple_of(SECTORS_PER_PAGE)
            && bytes.is_multiple_of(PAGE)
            && bytes <= u64::from(MAX_SEGMENTS * MAX_SEGMENT)
            && first + bytes / PAGE <= self.disk.pages();
        valid.then(|| first..first + bytes / PAGE).ok_or(io::ErrorKind::InvalidInput.into())
    }
}

impl Device for Block {
    const NAME: &'static str = "virtio-block";
    const ID: u32 = virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
    const FEATURES: u64 = 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_BLK_SIZE
        | 1 << VIRTIO_BLK_F_FLUSH;
    const QUEUE_SIZES: &'static [u16] = &[128];
    const ACCESS: DeviceAccess = DeviceAccess::ThroughVmm;
    type State = ();

    fn config(&self) -> Vec<u8> {
        let (geometry, block_size) = (0, 4096);
        let fields = [MAX_SEGMENT, MAX_SEGMENTS, geometry, block_size].map(u32::to_le_bytes);
        [&(self.disk.pages() * SECTORS_PER_PAGE).to_le_bytes(), fields.as_flattened()].concat()
    }

    fn notify(&mut self, _: usize, queues: &mut [Queue]) -> Result<(), Broken> {
        queues[0].serve_all(|request| self.serve(&request)).map(drop)
    }

    fn save(&self) {}

    fn load(&mut self, (): ()) {}
}
