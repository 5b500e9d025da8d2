//! Pages in transit: runs in ascending order, each a header and, unless it is zero, its data.
//!
//! Captures, archives and blank disks all travel this way. Whoever wrote a stream is not trusted.

use std::io::{self, Read, Write};
use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::chain::{Chain, Source};
use crate::error::{Result, damaged};
use crate::pages::{BATCH_PAGES, PAGE, batches, bytes_in, is_zero, runs_by};

/// What the pages of a capture are a difference from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Baseline {
    /// The last capture, which has since become the VM's parent.
    LastCapture,
    /// What the last capture was a difference from. That capture was never kept.
    Unchanged,
}

const END: u32 = 0;
const DATA: u32 = 1;
const ZERO: u32 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: U32,
    first: U64,
    count: U64,
}

#[derive(Debug)]
pub struct PageWriter<W> {
    to: W,
}

impl<W: Write> PageWriter<W> {
    pub fn new(to: W) -> Self {
        Self { to }
    }

    /// Adds whole pages from page `first` on. Those that are zero take no room.
    pub fn write(&mut self, first: u64, data: &[u8]) -> io::Result<()> {
        for (first, run, zero) in runs_by(first, data, |_, page| is_zero(page)) {
            let pages = first..first + run.len() as u64 / PAGE;
            if zero {
                self.header(ZERO, pages)?;
            } else {
                self.header(DATA, pages)?;
                self.to.write_all(run)?;
            }
        }
        Ok(())
    }

    /// Adds pages that are known to be zero.
    pub fn write_zeros(&mut self, pages: Range<u64>) -> io::Result<()> {
        self.header(ZERO, pages)
    }

    /// Adds `pages`, which `read` supplies a batch at a time.
    pub fn copy<E: From<io::Error>>(
        &mut self,
        pages: Range<u64>,
        mut read: impl FnMut(u64, &mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut buffer = vec![0; bytes_in(BATCH_PAGES.min(pages.end - pages.start))];
        for batch in batches(pages) {
            let data = &mut buffer[..bytes_in(batch.end - batch.start)];
            read(batch.start, data)?;
            self.write(batch.start, data)?;
        }
        Ok(())
    }

    /// Adds all that `chain` lists among its first `pages` pages.
    pub fn copy_chain(&mut self, chain: &Chain, pages: u64) -> Result<()> {
        for extent in chain.extents(0..pages) {
            match extent.source {
                Source::Absent => {}
                Source::Zero => self.header(ZERO, extent.pages)?,
                Source::Stored { .. } => self.copy(extent.pages, |at, to| chain.read(at, to))?,
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.header(END, 0..0)
    }

    fn header(&mut self, kind: u32, pages: Range<u64>) -> io::Result<()> {
        let count = (pages.end - pages.start).into();
        self.to.write_all(Header { kind: kind.into(), first: pages.start.into(), count }.as_bytes())
    }
}

pub(crate) enum Pages<'a> {
    Zero(Range<u64>),
    Data(u64, &'a [u8]),
}

pub(crate) struct PageReader<R> {
    from: R,
    /// The pages that may still come.
    allowed: Range<u64>,
    /// The pages whose data is next in the stream.
    announced: Range<u64>,
    buffer: Vec<u8>,
}

impl<R: Read> PageReader<R> {
    pub fn new(from: R, pages: u64) -> Self {
        Self { from, allowed: 0..pages, announced: 0..0, buffer: Vec::new() }
    }

    pub fn next_pages(&mut self) -> Result<Option<Pages<'_>>> {
        if self.announced.is_empty() {
            let mut header = Header::new_zeroed();
            read_exact(&mut self.from, header.as_mut_bytes())?;
            let first = header.first.get();
            let pages = first..first.saturating_add(header.count.get());
            let fits = self.allowed.contains(&first) && pages.end <= self.allowed.end;
            self.allowed.start = pages.end;
            match header.kind.get() {
                END => return Ok(None),
                ZERO if fits && !pages.is_empty() => return Ok(Some(Pages::Zero(pages))),
                DATA if fits && !pages.is_empty() => self.announced = pages,
                _ => return Err(damaged("its pages are out of order or out of range")),
            }
        }
        let batch = batches(self.announced.clone()).next().expect("some pages are announced");
        self.announced.start = batch.end;
        self.buffer.resize(bytes_in(batch.end - batch.start), 0);
        read_exact(&mut self.from, &mut self.buffer)?;
        Ok(Some(Pages::Data(batch.start, &self.buffer)))
    }
}

fn read_exact(from: &mut impl Read, buffer: &mut [u8]) -> Result<()> {
    from.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => damaged("its pages were cut short"),
        _ => error.into(),
    })
}
