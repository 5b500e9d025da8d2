//! What the manager can ask of a running VMM.
#![expect(unsafe_code, reason = "vouches that the guest is stopped while its RAM is handled")]

use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ramet_memory::WorkingSet;
use ramet_protocol::poll::{Interest, Ready};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::Serialize;

use super::turn::Requests;
use super::{Vmm, status, stopped};
use crate::api::{Capture, Captured, Generation, Request, Wiring, link};
use crate::{Error, Result};

/// The agent gives up on freezing well before this.
const FREEZE_PATIENCE: Duration = Duration::from_secs(20);
/// A manager that stalls in the middle of a message must not stall the VM for good.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);
const MAX_CLIENTS: usize = 256;
const SCRATCH_BUFFER: usize = 256 << 10;

impl Vmm {
    /// Waits for requests, and serves them. An error ends the VM.
    pub(super) fn serve(&mut self) -> Result<()> {
        let ready = self.turn(Requests::Welcome, None)?;
        if let Some(lifeline) = self.lifeline.clone().filter(|lifeline| ready.readable(lifeline)) {
            let request = link::receive(&lifeline)?;
            self.answer(request, &lifeline)?;
        }
        for client in
            self.clients.extract_if(.., |client| ready.readable(client)).collect::<Vec<_>>()
        {
            // A connection carries one request, or any number of rewinds.
            let Ok(request) = link::receive(&client) else { continue };
            let socket = Arc::into_inner(client).expect("the list was its only holder");
            match (request, &mut self.channel) {
                (Request::Console, _) => self.console.attach(socket),
                (Request::Agent, Some(channel)) => channel.attach(socket),
                (request @ Request::Rewind(_), _) => {
                    self.answer(request, &socket)?;
                    self.clients.push(Arc::new(socket));
                }
                (request, _) => self.answer(request, &socket)?,
            }
            self.pump(&Ready::default())?;
        }
        if let Some(listener) = self.listener.as_ref().filter(|listener| ready.readable(listener))
            && let Ok((client, _)) = listener.accept()
            && self.clients.len() < MAX_CLIENTS
        {
            client.set_read_timeout(Some(CLIENT_PATIENCE))?;
            client.set_write_timeout(Some(CLIENT_PATIENCE))?;
            self.clients.push(Arc::new(client));
        }
        Ok(())
    }

    fn answer(&mut self, request: Request, to: &UnixStream) -> Result<()> {
        match request {
            Request::Begin(wiring, generation) => reply(to, fatal(self.begin(*wiring, generation))),
            Request::Detach => {
                self.lifeline = None;
                reply(to, Ok(()))
            }
            Request::Pause => reply(to, self.pause()),
            Request::Resume => reply(to, self.resume()),
            Request::Capture(capture) => reply(to, self.capture(capture)),
            Request::Rewind(_) if !self.history.can_rewind() => reply::<()>(
                to,
                Err(Error::Refused("only a VM that is mapped from a snapshot rewinds")),
            ),
            Request::Rewind(generation) => reply(to, fatal(self.rewind(generation))),
            Request::Shutdown => reply(to, self.shut_down()),
            Request::TakeLink => reply(to, Ok(self.spare_link.take())),
            Request::End => Err(stopped("it was removed")),
            Request::Agent | Request::Console => Ok(()),
        }
    }

    fn begin(&mut self, wiring: Wiring, generation: Generation) -> Result<()> {
        self.listener = Some(wiring.listener.take::<UnixListener>());
        self.console.log_to(wiring.log.take());
        (self.network, self.spare_link) =
            wiring.network.map(|(near, far)| ((near.take(), Interest::empty()), far)).unzip();
        self.start_generation(generation, wiring.first_stream.map(|stream| stream.take()))
    }

    /// Identity, clock and the first command all wait in the queue before a vCPU runs.
    fn start_generation(
        &mut self,
        generation: Generation,
        first: Option<UnixStream>,
    ) -> Result<()> {
        self.paused = false;
        let (Some(channel), Some(mut wake)) = (&mut self.channel, generation.wake) else {
            self.machine.announce(generation.id);
            first.into_iter().for_each(|socket| self.console.attach(socket));
            return self.first_turn();
        };
        if let Some(origin) = &self.origin {
            wake.clock = SystemTime::UNIX_EPOCH.elapsed().ok();
            wake.added_memory.clone_from(&origin.added_memory);
        }
        // The manager's bytes may linger in a heap that another VM's process is forked from.
        let mut own = [0; 32];
        getrandom(&mut own, GetRandomFlags::empty()).map_err(std::io::Error::from)?;
        wake.entropy.iter_mut().zip(own).for_each(|(byte, own)| *byte ^= own);
        channel.wake(wake);
        first.into_iter().for_each(|socket| channel.attach(socket));
        self.machine.announce(generation.id);
        self.first_turn()?;
        let refusal = |why| stopped(format!("the guest did not start: {why}"));
        self.await_answer(generation.patience)?.map_err(refusal)?;
        self.working_set.iter_mut().for_each(WorkingSet::note_awake);
        Ok(())
    }

    /// Takes in what is already waiting on the sockets, and then lets the guest run.
    fn first_turn(&mut self) -> Result<()> {
        self.turn(Requests::Later, Some(Instant::now())).map(drop)
    }

    /// A Linux guest is frozen first, so that it can be captured while it is paused. One that will
    /// not freeze is paused all the same.
    fn pause(&mut self) -> Result<()> {
        if let Err(error @ Error::Stopped(_)) = self.freeze() {
            return Err(error);
        }
        self.paused = true;
        self.pump(&Ready::default())
    }

    fn resume(&mut self) -> Result<()> {
        self.channel.iter_mut().filter(|channel| channel.frozen).for_each(|channel| channel.thaw());
        self.paused = false;
        self.pump(&Ready::default())
    }

    fn shut_down(&mut self) -> Result<()> {
        self.resume()?;
        self.channel.as_mut().ok_or(Error::Refused("a bare VM has no agent"))?.shut_down();
        self.pump(&Ready::default())
    }

    fn freeze(&mut self) -> Result<()> {
        let Some(channel) = self.channel.as_mut().filter(|channel| !channel.frozen) else {
            return Ok(());
        };
        if self.paused {
            return Err(Error::Refused("the guest would not freeze when it was paused; resume it"));
        }
        channel.freeze();
        let answer = self.await_answer(FREEZE_PATIENCE)?;
        let channel = self.channel.as_mut().expect("it was there above");
        channel.frozen = answer.is_ok();
        answer.map_err(|why| {
            channel.thaw();
            Error::Guest(format!("the guest did not freeze its workloads: {why}"))
        })
    }

    fn capture(&mut self, capture: Capture) -> Result<Captured> {
        let published = capture.parent.is_some() && capture.parent == self.last_capture;
        if !published && capture.parent != self.parent {
            return Err(Error::Refused("the VM's record does not match its memory; restore it"));
        }
        let (started, was_paused) = (Instant::now(), self.paused);
        self.freeze()?;
        self.set_running(false);
        let state = self.write_out(&capture, published);
        self.paused = true;
        let stay_paused = was_paused || capture.stay_paused && state.is_ok();
        if !stay_paused {
            self.resume()?;
        }
        Ok(Captured { state: state?, pause: started.elapsed() })
    }

    /// RAM and the disk each take note of `published` whether or not the other fails.
    fn write_out(
        &mut self,
        capture: &Capture,
        published: bool,
    ) -> Result<ramet_snapshot::Sections> {
        let state = self.machine.save()?;
        (self.parent, self.last_capture) = (capture.parent, Some(capture.id));
        let mut scratch = BufWriter::with_capacity(SCRATCH_BUFFER, capture.scratch.file());
        // SAFETY: the vCPUs are paused, and devices run only on their threads and on this one.
        let ram = unsafe { self.history.capture(published, &mut scratch) };
        if let Some(devices) = &self.machine.board().peripherals {
            devices.block.with_device(|block| block.disk.capture(published, &mut scratch))?;
        }
        ram?;
        scratch.flush()?;
        Ok(state)
    }

    fn rewind(&mut self, generation: Generation) -> Result<()> {
        self.set_running(false);
        self.review();
        let origin = self.origin.as_ref().expect("a VM that can rewind was restored");
        // SAFETY: the vCPUs are paused, and devices run only on their threads and on this one.
        self.machine.undo_writes(|written| unsafe { self.history.rewind(written) })?;
        if let Some(devices) = &self.machine.board().peripherals {
            devices.block.with_device(|block| block.disk.rewind())?;
        }
        self.machine.rewind(&origin.state)?;
        if let Some(devices) = &self.machine.board().peripherals {
            let link = self.network.as_ref().map(|(link, _)| link.as_fd());
            devices.net.with_device(|net| net.rewind(link));
        }
        (self.parent, self.last_capture) = (Some(origin.id), None);
        self.start_generation(generation, None)
    }
}

/// After these steps fail, the guest is in no state to go on.
fn fatal(result: Result<()>) -> Result<()> {
    result.map_err(|error| if let Error::Stopped(_) = error { error } else { stopped(error) })
}

/// Tells the manager how it went, and passes on an error that ends the VM.
fn reply<T: Serialize>(to: &UnixStream, result: Result<T>) -> Result<()> {
    let result = result.map_err(status::explain);
    // A manager that has died leaves things for the next one to put right.
    _ = link::send(to, &result.as_ref().map_err(ToString::to_string));
    match result {
        Err(error @ Error::Stopped(_)) => Err(error),
        _ => Ok(()),
    }
}
