//! A running VM, as the VMM's main thread sees it: the event loop that moves its devices' bytes,
//! and the operations that the manager asks for.
#![expect(unsafe_code, reason = "vouches that the guest is stopped while its RAM is handled")]

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ramet_hypervisor::kvm::KvmVm;
use ramet_memory::{RamTracker, WorkingSet};
use ramet_protocol::event_loop::{EventLoop, Interest, Ready, Source, WatchList};
use ramet_snapshot::Sections;
use ramet_snapshot::stream::Baseline;
use rustix::rand::{GetRandomFlags, getrandom};

use super::channel::Channel;
use super::console::Console;
use super::disk_reads;
use super::disk_wait::DiskWait;
use super::mapped::MappedLayers;
use crate::api::{Capture, CaptureId, Captured, FLUSH_TIMEOUT, Generation};
use crate::error::{Error, Result};
use crate::machine::Machine;

/// How much of a clone's life its hint is about.
const HINT_WINDOW: Duration = Duration::from_secs(2);
/// The agent gives up on freezing well before this.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(20);
/// A flush is given up once the guest has gone this long without using its disk.
const FLUSH_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long consoles get to read a guest's final output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const SCRATCH_BUFFER: usize = 256 << 10;
const DISK_IS_WAITING: &str = "its disk is waiting for room on the host; free some, and try again";

/// What the agent answered: that it did as asked, or why not.
type AgentAnswer = std::result::Result<(), String>;

/// The snapshot that a VM was restored from.
pub struct RestoredFrom {
    pub id: CaptureId,
    pub state: Sections,
    /// RAM that the guest in the snapshot has not seen.
    pub added_memory: Vec<Range<u64>>,
    /// Absent where RAM is a copy.
    pub mapped: Option<MappedLayers>,
    /// Kept for [`HINT_WINDOW`], or until the first rewind or the VM's end.
    pub working_set: Option<WorkingSet>,
    /// Only a template has this list.
    pub disk_reads: Option<File>,
}

/// Where the guest's packets go.
enum Link {
    /// It has no network, or its network has died. They are dropped.
    Absent,
    /// Its network is about to start. They wait in the guest's queue.
    Expected,
    Attached {
        socket: Source<OwnedFd>,
        interest: Interest,
    },
}

impl Link {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Attached { socket, .. } => Some(socket.as_fd()),
            Self::Absent | Self::Expected => None,
        }
    }
}

pub struct Vm {
    /// While there is one, the VM ends when it closes.
    pub lifeline: Option<Arc<Source<UnixStream>>>,
    event_loop: EventLoop,
    machine: Machine<KvmVm>,
    tracker: RamTracker,
    restored: Option<RestoredFrom>,
    review_hint_at: Instant,
    /// The eventfd through which devices wake this thread.
    wakeup: Source<Arc<OwnedFd>>,
    console: Console,
    /// A bare VM has none.
    channel: Option<Channel>,
    link: Link,
    disk_wait: DiskWait,
    /// What the pages that may have changed are relative to, and the capture that may replace it.
    parent: Option<CaptureId>,
    last_capture: Option<CaptureId>,
    /// The manager wants the guest stopped.
    paused: bool,
    vcpus_running: bool,
}

impl Vm {
    /// The VM starts out paused.
    pub fn new(
        machine: Machine<KvmVm>,
        tracker: RamTracker,
        restored: Option<RestoredFrom>,
        wakeup: Arc<OwnedFd>,
    ) -> io::Result<Self> {
        Ok(Self {
            lifeline: None,
            event_loop: EventLoop::new()?,
            channel: machine.board().peripherals.is_some().then(Channel::new),
            machine,
            tracker,
            parent: restored.as_ref().map(|restored| restored.id),
            restored,
            review_hint_at: Instant::now() + HINT_WINDOW,
            wakeup: Source::new(wakeup),
            console: Console::default(),
            link: Link::Absent,
            disk_wait: DiskWait::default(),
            last_capture: None,
            paused: true,
            vcpus_running: false,
        })
    }

    /// Runs the guest for the first time.
    pub fn begin(
        &mut self,
        log: File,
        first_stream: Option<UnixStream>,
        generation: Generation,
    ) -> Result<()> {
        self.console.log_to(log);
        if generation.wake.as_ref().is_some_and(|wake| wake.network) {
            self.link = Link::Expected;
        }
        self.start_generation(generation, first_stream)
    }

    pub fn attach_console(&mut self, socket: UnixStream) -> Result<()> {
        self.console.attach(socket);
        self.pump(&Ready::default())
    }

    pub fn attach_agent(&mut self, socket: UnixStream) -> Result<()> {
        if let Some(channel) = &mut self.channel {
            channel.attach(socket);
        }
        self.pump(&Ready::default())
    }

    pub fn attach_link(&mut self, socket: OwnedFd) -> Result<()> {
        let devices = self.machine.board().peripherals.as_ref();
        let devices = devices.ok_or(Error::Refused("a bare VM has no network"))?;
        // The device may still be waiting for an answer from the network that died.
        if !matches!(self.link, Link::Expected) {
            devices.net.with_device(|net| net.rewind(Some(socket.as_fd())));
        }
        self.link = Link::Attached { socket: Source::new(socket), interest: Interest::empty() };
        self.pump(&Ready::default())
    }

    /// A Linux guest is frozen first, so that it can be captured while it is paused. One that will
    /// not freeze is paused all the same.
    pub fn pause(&mut self) -> Result<()> {
        if let Err(error @ Error::Stopped(_)) = self.freeze() {
            return Err(error);
        }
        self.paused = true;
        self.pump(&Ready::default())
    }

    pub fn resume(&mut self) -> Result<()> {
        if let Some(channel) = self.channel.as_mut().filter(|channel| channel.frozen) {
            channel.thaw();
        }
        self.paused = false;
        self.pump(&Ready::default())
    }

    pub fn shut_down(&mut self) -> Result<()> {
        self.resume()?;
        self.channel.as_mut().ok_or(Error::Refused("a bare VM has no agent"))?.shut_down();
        self.pump(&Ready::default())
    }

    /// The vCPUs of a paused VM run for this, while its workloads stay frozen.
    pub fn flush(&mut self) -> Result<()> {
        self.check_can_freeze()?;
        let Some(channel) = &mut self.channel else { return Ok(()) };
        channel.flush();
        let was_paused = std::mem::replace(&mut self.paused, false);
        let answer = self.await_flush();
        self.paused = was_paused;
        self.pump(&Ready::default())?;
        answer?.map_err(|why| Error::Guest(format!("the guest did not flush its disk: {why}")))
    }

    pub fn capture(&mut self, capture: &Capture) -> Result<Captured> {
        let baseline = if capture.parent.is_some() && capture.parent == self.last_capture {
            Baseline::LastCapture
        } else if capture.parent == self.parent {
            Baseline::Unchanged
        } else {
            return Err(Error::Refused("the VM's record does not match its memory; restore it"));
        };
        self.check_mapped_layers()?;
        let started = Instant::now();
        let was_paused = self.paused;
        self.freeze()?;
        self.pause_vcpus();
        let state = self.write_out(capture, baseline);
        self.paused = true;
        let stay_paused = was_paused || (capture.stay_paused && state.is_ok());
        if !stay_paused {
            self.resume()?;
        }
        Ok(Captured { state: state?, pause: started.elapsed() })
    }

    pub fn take_disk_reads(&self) -> Vec<Range<u64>> {
        let devices = self.machine.board().peripherals.as_ref();
        devices.map_or(Vec::new(), |all| all.block.with_device(|block| block.disk.take_read_log()))
    }

    pub fn can_rewind(&self) -> bool {
        self.tracker.can_rewind()
    }

    pub fn rewind(&mut self, generation: Generation) -> Result<()> {
        self.pause_vcpus();
        self.check_mapped_layers()?;
        self.review_hint();
        self.report_disk_reads();
        let restored = self.restored.as_ref().expect("a VM that can rewind was restored");
        // SAFETY: the vCPUs are paused, and devices run only on their threads and on this one.
        self.machine.undo_writes(|written| unsafe { self.tracker.rewind(written) })?;
        self.machine.rewind(&restored.state)?;
        if let Some(devices) = &self.machine.board().peripherals {
            devices.block.with_device(|block| {
                block.disk.rewind()?;
                self.disk_wait.note(block)
            })?;
            devices.net.with_device(|net| net.rewind(self.link.socket()));
        }
        self.parent = Some(restored.id);
        self.last_capture = None;
        self.start_generation(generation, None)
    }

    /// Stops the guest, and hands over what it has already said and written.
    pub fn wind_down(&mut self) {
        self.pause_vcpus();
        self.report_disk_reads();
        let board = self.machine.board();
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        self.console.pump(board, &Ready::default());
        while !self.console.is_drained() && Instant::now() < deadline {
            let mut list = WatchList::default();
            list.until(deadline);
            self.console.watch(&mut list);
            let ready = self.event_loop.wait(list).unwrap_or_default();
            self.console.pump(board, &ready);
        }
        self.review_hint();
    }

    /// One turn of the event loop. `watch_more` adds what else the caller is waiting for.
    pub fn wait_and_pump<'a>(
        &mut self,
        watch_more: impl FnOnce(&mut WatchList<'a>),
    ) -> Result<Ready> {
        let mut list = WatchList::default();
        watch_more(&mut list);
        let ready = self.wait(list)?;
        if self.lifeline.as_ref().is_some_and(|lifeline| ready.hung_up(lifeline)) {
            return Err(Error::fatal("the command that owned it ended"));
        }
        if ready.readable(&self.wakeup) {
            _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        }
        self.pump(&ready)?;
        self.advance_hint(&ready)?;
        Ok(ready)
    }

    fn wait<'a>(&'a mut self, mut list: WatchList<'a>) -> io::Result<Ready> {
        if let Some(working_set) = self.restored.as_ref().and_then(|it| it.working_set.as_ref()) {
            list.until(if working_set.has_more() { Instant::now() } else { self.review_hint_at });
        }
        if let Some(retry_at) = self.disk_wait.retry_at() {
            list.until(retry_at);
        }
        list.watch(&self.wakeup, Interest::IN);
        self.console.watch(&mut list);
        if let Some(channel) = &self.channel {
            channel.watch(&mut list);
        }
        if let Link::Attached { socket, interest } = &self.link {
            list.watch(socket, *interest);
        }
        if let Some(lifeline) = &self.lifeline {
            list.watch(lifeline, Interest::empty());
        }
        self.event_loop.wait(list)
    }

    /// Moves what can move. Also what makes a change to `paused` take effect.
    fn pump(&mut self, ready: &Ready) -> Result<()> {
        let board = self.machine.board();
        self.console.pump(board, ready);
        if let (Some(channel), Some(devices)) = (&mut self.channel, &board.peripherals) {
            channel.pump(&devices.console, ready)?;
            self.disk_wait.update(devices)?;
            if let Link::Attached { socket, .. } = &self.link
                && ready.hung_up(socket)
            {
                self.link = Link::Absent;
            }
            if !matches!(self.link, Link::Expected) {
                let wanted = devices.net.drive(|net, queues| net.pump(queues, self.link.socket()));
                if let Link::Attached { interest, .. } = &mut self.link {
                    *interest = wanted.unwrap_or(Interest::empty());
                }
            }
        }
        if let Some(stop) = board.stopped() {
            return Err(Error::Stopped(stop.clone()));
        }
        if self.paused || self.console.is_congested() {
            self.pause_vcpus();
        } else {
            self.resume_vcpus();
        }
        Ok(())
    }

    /// Brings in more of the hint whenever nothing else is ready, and reviews it when it is time.
    fn advance_hint(&mut self, ready: &Ready) -> Result<()> {
        let Some(working_set) = self.working_set() else { return Ok(()) };
        if working_set.has_more() && ready.is_empty() {
            // This stops the guest, so it comes last: a clone that does less has ended by now.
            if let Some(addresses) = working_set.populate_more() {
                self.pause_vcpus();
                self.machine.pre_fault(&addresses);
                self.pump(ready)?;
            }
        } else if Instant::now() >= self.review_hint_at {
            self.review_hint();
        }
        Ok(())
    }

    /// A hint that cannot be written costs later clones some time, and no more.
    fn review_hint(&mut self) {
        if let Some(working_set) = self.restored.as_mut().and_then(|it| it.working_set.take()) {
            _ = working_set.review();
        }
    }

    /// Like a hint, the list is only there to save later clones some time.
    fn report_disk_reads(&self) {
        let list = self.restored.as_ref().and_then(|restored| restored.disk_reads.as_ref());
        if let Some(list) = list {
            _ = disk_reads::report(self.take_disk_reads(), list);
        }
    }

    fn working_set(&mut self) -> Option<&mut WorkingSet> {
        self.restored.as_mut()?.working_set.as_mut()
    }

    fn check_mapped_layers(&mut self) -> Result<()> {
        match self.restored.as_mut().and_then(|restored| restored.mapped.as_mut()) {
            Some(mapped) => mapped.check(),
            None => Ok(()),
        }
    }

    fn resume_vcpus(&mut self) {
        if !self.vcpus_running {
            self.vcpus_running = true;
            self.machine.resume();
        }
    }

    fn pause_vcpus(&mut self) {
        if self.vcpus_running {
            self.vcpus_running = false;
            self.machine.pause();
            self.console.pump(self.machine.board(), &Ready::default());
        }
    }

    /// Identity, clock and the first command all wait in the queue before a vCPU runs.
    fn start_generation(
        &mut self,
        generation: Generation,
        first_stream: Option<UnixStream>,
    ) -> Result<()> {
        self.paused = false;
        self.machine.announce(generation.id);
        let (Some(channel), Some(mut wake)) = (&mut self.channel, generation.wake) else {
            if let Some(socket) = first_stream {
                self.console.attach(socket);
            }
            return self.wait_until(Instant::now());
        };
        if let Some(restored) = &self.restored {
            wake.clock = SystemTime::UNIX_EPOCH.elapsed().ok();
            wake.added_memory.clone_from(&restored.added_memory);
        }
        // Drawn here, so that no other process ever holds a copy.
        getrandom(&mut wake.entropy, GetRandomFlags::empty()).map_err(io::Error::from)?;
        channel.wake(wake);
        if let Some(socket) = first_stream {
            channel.attach(socket);
        }
        // This takes in what is already waiting on the sockets, and then lets the guest run.
        self.wait_until(Instant::now())?;
        let answer = self.await_answer(generation.timeout)?;
        answer.map_err(|why| Error::fatal(format!("the guest did not start: {why}")))?;
        if let Some(working_set) = self.working_set() {
            working_set.note_awake();
        }
        Ok(())
    }

    fn check_can_freeze(&self) -> Result<()> {
        if self.paused && self.channel.as_ref().is_some_and(|channel| !channel.frozen) {
            return Err(Error::Refused("the guest would not freeze when it was paused; resume it"));
        }
        Ok(())
    }

    fn freeze(&mut self) -> Result<()> {
        self.check_can_freeze()?;
        let Some(channel) = self.channel.as_mut().filter(|channel| !channel.frozen) else {
            return Ok(());
        };
        channel.freeze();
        let answer = self.await_answer(FREEZE_TIMEOUT)?;
        let channel = self.channel.as_mut().expect("it was there above");
        channel.frozen = answer.is_ok();
        answer.map_err(|why| {
            channel.thaw();
            Error::Guest(format!("the guest did not freeze its workloads: {why}"))
        })
    }

    /// RAM and the disk each take note of `baseline` whether or not the other fails.
    fn write_out(&mut self, capture: &Capture, baseline: Baseline) -> Result<Sections> {
        let devices = self.machine.board().peripherals.as_ref();
        // A clone would never be told to look at the request that is waiting.
        if devices.is_some_and(|all| all.block.with_device(|block| block.stall().is_some())) {
            return Err(Error::Refused(DISK_IS_WAITING));
        }
        let state = self.machine.save()?;
        self.parent = capture.parent;
        self.last_capture = Some(capture.id);
        let mut scratch = BufWriter::with_capacity(SCRATCH_BUFFER, capture.scratch.file());
        // SAFETY: the vCPUs are paused, and devices run only on their threads and on this one.
        let ram = unsafe { self.tracker.capture(baseline, &mut scratch) };
        if let Some(devices) = devices {
            devices.block.with_device(|block| block.disk.capture(baseline, &mut scratch))?;
        }
        ram?;
        scratch.flush()?;
        Ok(state)
    }

    /// A flush may take minutes, so the wait goes on for as long as the guest is using its disk.
    fn await_flush(&mut self) -> Result<AgentAnswer> {
        let started = Instant::now();
        let mut progress = (self.disk_requests_served(), started);
        self.pump(&Ready::default())?;
        loop {
            if let Some(answer) = self.take_answer() {
                return Ok(answer);
            }
            if self.disk_wait.is_waiting() {
                return Ok(Err(DISK_IS_WAITING.into()));
            }
            let (served_before, since) = progress;
            if since.elapsed() >= FLUSH_IDLE_TIMEOUT {
                let served = self.disk_requests_served();
                if served == served_before || started.elapsed() >= FLUSH_TIMEOUT {
                    return Ok(Err(no_answer_within(started.elapsed())));
                }
                progress = (served, Instant::now());
            }
            self.wait_until(progress.1 + FLUSH_IDLE_TIMEOUT)?;
        }
    }

    fn disk_requests_served(&self) -> u64 {
        let devices = self.machine.board().peripherals.as_ref();
        devices.map_or(0, |all| all.block.with_device(|block| block.requests_served()))
    }

    /// Serves the guest until the agent answers, or `timeout` is up.
    fn await_answer(&mut self, timeout: Duration) -> Result<AgentAnswer> {
        let deadline = Instant::now() + timeout;
        self.pump(&Ready::default())?;
        loop {
            if let Some(answer) = self.take_answer() {
                return Ok(answer);
            }
            if Instant::now() >= deadline {
                return Ok(Err(no_answer_within(timeout)));
            }
            self.wait_until(deadline)?;
        }
    }

    fn take_answer(&mut self) -> Option<AgentAnswer> {
        let answer = self.channel.as_mut()?.take_answer()?;
        Some(answer.map_err(|why| ramet_protocol::printable(&why)))
    }

    /// One turn of the event loop, in which the manager's requests wait.
    fn wait_until(&mut self, deadline: Instant) -> Result<()> {
        self.wait_and_pump(|list| list.until(deadline)).map(drop)
    }
}

fn no_answer_within(time: Duration) -> String {
    format!("its agent did not answer within {}s", time.as_secs())
}
