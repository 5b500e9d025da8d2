//! A typed client for the guest's commands.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;

use crate::{Command, Pages, Work};

/// Why a command got no good answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The stream failed.
    #[error("cannot talk to the probe guest: {0}")]
    Io(#[from] io::Error),
    /// The stream ended.
    #[error("the probe guest's console closed")]
    Closed,
    /// The guest refused the command, or crashed.
    #[error("the probe guest reported: {0}")]
    Guest(String),
    /// The answer does not fit the command.
    #[error("the probe guest's answer makes no sense: {0}")]
    Garbled(String),
}

type Result<T> = std::result::Result<T, Error>;

/// The machine as the guest found it at boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Info {
    /// How many vCPUs are running.
    pub cpus: u64,
    /// How many arena pages the boot memory map covers.
    pub pages: u64,
}

/// Counters of the background activities, over all vCPUs since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// Units of [`Probe::burn`] done, each some microseconds long.
    pub burned: u64,
    /// Pages written by [`Probe::scribble`].
    pub scribbled: u64,
    /// Pages that did not hold what their writer had last put there.
    pub scribble_errors: u64,
    /// Times that a vCPU running [`Probe::timers`] saw its own TSC go back.
    pub tsc_reversals: u64,
    /// The most cycles by which a vCPU's TSC was behind an earlier reading on any vCPU.
    pub tsc_skew: u64,
    /// Comparisons made for [`Probe::watch_sse`].
    pub sse_checks: u64,
    /// Those that found a register changed.
    pub sse_errors: u64,
}

/// A reader and a writer as one stream, such as a child's stdout and stdin.
#[derive(Debug)]
pub struct Duplex<R, W>(pub R, pub W);

impl<R: Read, W> Read for Duplex<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R, W: Write> Write for Duplex<R, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

/// A connection to the guest's COM1. Calls block for as long as the stream does.
///
/// Pages are arena page numbers: see [`address_of`](crate::address_of). Seed 0 stands for zeros.
#[derive(Debug)]
pub struct Probe<S> {
    stream: BufReader<S>,
}

impl<S: Read + Write> Probe<S> {
    /// Wraps a stream. The guest need not have booted yet.
    pub fn new(stream: S) -> Self {
        Self { stream: BufReader::new(stream) }
    }

    /// The stream underneath.
    pub fn stream(&mut self) -> &mut S {
        self.stream.get_mut()
    }

    /// Waits for the shortest possible answer.
    pub fn ping(&mut self) -> Result<()> {
        self.order(Command::Ping)
    }

    /// Asks for the machine's size.
    pub fn info(&mut self) -> Result<Info> {
        self.ask(Command::Info).map(|[cpus, pages]| Info { cpus, pages })
    }

    /// Fills pages with a seed's pattern, on all vCPUs.
    pub fn fill(&mut self, pages: Range<u64>, seed: u64) -> Result<()> {
        self.order(Command::Fill(pages.into(), seed))
    }

    /// Counts the pages that do not hold a seed's pattern, on all vCPUs.
    pub fn check(&mut self, pages: Range<u64>, seed: u64) -> Result<u64> {
        self.ask(Command::Check(pages.into(), seed)).map(|[wrong]| wrong)
    }

    /// Checksums pages, on all vCPUs. See [`expected_sum`](crate::expected_sum).
    pub fn sum(&mut self, pages: Range<u64>) -> Result<u64> {
        self.ask(Command::Sum(pages.into())).map(|[sum]| sum)
    }

    /// Fills one page, on vCPU 0.
    pub fn poke(&mut self, page: u64, seed: u64) -> Result<()> {
        self.order(Command::Poke(page, seed))
    }

    /// The seed whose pattern fills a page, or `None` if it holds anything else.
    pub fn peek(&mut self, page: u64) -> Result<Option<u64>> {
        self.send(Command::Peek(page))?;
        Ok(self.receive()?.first().copied())
    }

    /// Touches scattered pages, on vCPU 0. See [`expected_digest`](crate::expected_digest).
    pub fn work(&mut self, work: Work) -> Result<u64> {
        self.ask(Command::Work(work)).map(|[digest]| digest)
    }

    /// Points the window, which starts at page 0, at a page by editing a 4 KiB page-table entry.
    pub fn map_window(&mut self, page: u64) -> Result<()> {
        self.order(Command::Map(page))
    }

    /// Reads the seed of the page behind the window, without flushing the TLB.
    pub fn read_window(&mut self) -> Result<u64> {
        self.ask(Command::Window).map(|[seed]| seed)
    }

    /// Makes every vCPU sleep for `cycles` of its timer, over and over.
    pub fn timers(&mut self, cycles: u64) -> Result<()> {
        self.order(Command::Timers(cycles))
    }

    /// Whether its timers are TSC deadlines. Otherwise they are the APIC's one-shot timer.
    pub fn has_deadline_timer(&mut self) -> Result<bool> {
        self.ask(Command::Deadline).map(|[answer]| answer != 0)
    }

    /// How many sleeps each vCPU has finished. A lost timer interrupt stops its count for good.
    pub fn ticks(&mut self) -> Result<Vec<u64>> {
        self.send(Command::Ticks)?;
        self.receive()
    }

    /// Makes the other vCPUs, or the only one, check and rewrite pages without end.
    pub fn scribble(&mut self, pages: Range<u64>) -> Result<()> {
        self.order(Command::Scribble(pages.into()))
    }

    /// Makes every vCPU spin. Commands are still answered.
    pub fn burn(&mut self) -> Result<()> {
        self.order(Command::Burn)
    }

    /// Makes the guest print numbered lines from 0 without end. Other calls skip them.
    pub fn count(&mut self) -> Result<()> {
        self.order(Command::Count)
    }

    /// The number on the next whole line of [`count`](Self::count).
    pub fn next_count(&mut self) -> Result<u64> {
        exactly(self.next_line("count")?).map(|[number]| number)
    }

    /// Keeps a pattern in the SSE registers whenever a vCPU halts or does I/O, and compares it
    /// afterwards. Seed 0 ends this.
    pub fn watch_sse(&mut self, seed: u64) -> Result<()> {
        self.order(Command::Sse(seed))
    }

    /// Reads the background activities' counters.
    pub fn status(&mut self) -> Result<Status> {
        let [burned, scribbled, scribble_errors, tsc_reversals, tsc_skew, sse_checks, sse_errors] =
            self.ask(Command::Status)?;
        Ok(Status {
            burned,
            scribbled,
            scribble_errors,
            tsc_reversals,
            tsc_skew,
            sse_checks,
            sse_errors,
        })
    }

    /// Ends timers, scribbling, burning and counting on every vCPU.
    pub fn stop(&mut self) -> Result<()> {
        self.order(Command::Stop)
    }

    /// Tells the guest to power off. There is no answer.
    pub fn off(&mut self) -> Result<()> {
        self.send(Command::Off)
    }

    /// Sends a command without waiting for its answer.
    pub fn send(&mut self, command: Command) -> Result<()> {
        // One write, so that the guest gets one interrupt.
        self.stream().write_all(format!("{command}\n").as_bytes())?;
        Ok(self.stream().flush()?)
    }

    /// Waits for the next answer, and returns its numbers.
    pub fn receive(&mut self) -> Result<Vec<u64>> {
        self.next_line("ok")
    }

    fn order(&mut self, command: Command) -> Result<()> {
        self.ask(command).map(|[]| ())
    }

    fn ask<const N: usize>(&mut self, command: Command) -> Result<[u64; N]> {
        self.send(command)?;
        exactly(self.receive()?)
    }

    /// Skips other lines: the banner, a VMM's own messages, or the tail of one cut by a snapshot.
    fn next_line(&mut self, tag: &str) -> Result<Vec<u64>> {
        loop {
            let mut bytes = Vec::new();
            self.stream.read_until(b'\n', &mut bytes)?;
            let line = String::from_utf8_lossy(bytes.strip_suffix(b"\n").ok_or(Error::Closed)?);
            if let Some(reason) = line.strip_prefix("err ") {
                return Err(Error::Guest(reason.trim_end().to_owned()));
            }
            let mut fields = line.split_ascii_whitespace();
            if fields.next() == Some(tag) {
                let garbled = |_| Error::Garbled(line.to_string());
                return fields.map(|field| field.parse().map_err(garbled)).collect();
            }
        }
    }
}

fn exactly<const N: usize>(numbers: Vec<u64>) -> Result<[u64; N]> {
    numbers.try_into().map_err(|numbers| Error::Garbled(format!("{numbers:?}")))
}

impl From<Range<u64>> for Pages {
    fn from(range: Range<u64>) -> Self {
        Self { first: range.start, count: range.end.saturating_sub(range.start) }
    }
}
