//! One turn of the VMM's loop: wait for something to happen, and move what can move.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ramet_memory::WorkingSet;
use ramet_protocol::poll::{Interest, Poll, Ready};

use super::{Vmm, stopped};
use crate::{Error, Result};

/// How long readers get to take a guest's last words.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Whether a turn also ends when the manager has a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Requests {
    Welcome,
    Later,
}

impl Vmm {
    pub(super) fn turn(&mut self, requests: Requests, deadline: Option<Instant>) -> Result<Ready> {
        let mut poll = Poll::default();
        deadline.into_iter().for_each(|deadline| poll.until(deadline));
        if let Some(working_set) = &self.working_set {
            poll.until(if working_set.has_more() { Instant::now() } else { self.review_at });
        }
        poll.watch(&self.bell, Interest::IN);
        self.console.watch(&mut poll);
        self.channel.iter().for_each(|channel| channel.watch(&mut poll));
        self.network.iter().for_each(|(link, interest)| poll.watch(link, *interest));
        let welcome = if requests == Requests::Welcome { Interest::IN } else { Interest::empty() };
        self.lifeline.iter().for_each(|lifeline| poll.watch(lifeline, welcome));
        if requests == Requests::Welcome {
            self.listener.iter().for_each(|listener| poll.watch(listener, welcome));
            self.clients.iter().for_each(|client| poll.watch(client, welcome));
        }
        let ready = poll.wait()?;

        if self.lifeline.as_ref().is_some_and(|lifeline| ready.hung_up(lifeline)) {
            return Err(stopped("the command that owned it ended"));
        }
        if ready.readable(&self.bell) {
            _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
        self.pump(&ready)?;
        match &mut self.working_set {
            Some(working_set) if working_set.has_more() && ready.is_empty() => {
                // This stops the guest, so it comes last: a clone that does less has ended by now.
                if let Some(addresses) = working_set.populate_more() {
                    self.set_running(false);
                    self.machine.pre_fault(&addresses);
                    self.pump(&ready)?;
                }
            }
            Some(_) if Instant::now() >= self.review_at => self.review(),
            _ => {}
        }
        Ok(ready)
    }

    /// A hint that cannot be written costs later clones some time, and no more.
    pub(super) fn review(&mut self) {
        _ = self.working_set.take().map(WorkingSet::review);
    }

    /// Also what makes a change to `paused` take effect.
    pub(super) fn pump(&mut self, ready: &Ready) -> Result<()> {
        let board = self.machine.board();
        self.console.pump(board, ready);
        if let (Some(channel), Some(devices)) = (&mut self.channel, &board.peripherals) {
            channel.pump(&devices.console, ready)?;
            self.network.take_if(|(link, _)| ready.hung_up(link));
            let link = self.network.as_ref().map(|(link, _)| link.as_fd());
            let wanted = devices.net.drive(|net, queues| net.pump(queues, link));
            if let Some((_, interest)) = &mut self.network {
                *interest = wanted.unwrap_or(Interest::empty());
            }
        }
        if let Some(stop) = board.stopped() {
            return Err(Error::Stopped(stop.clone()));
        }
        self.set_running(!self.paused && !self.console.is_congested());
        Ok(())
    }

    pub(super) fn set_running(&mut self, running: bool) {
        match (std::mem::replace(&mut self.running, running), running) {
            (false, true) => self.machine.resume(),
            (true, false) => {
                self.machine.pause();
                self.console.flush(self.machine.board());
            }
            _ => {}
        }
    }

    /// Serves the guest until the agent answers. The inner error is the agent's, or its silence.
    pub(super) fn await_answer(
        &mut self,
        patience: Duration,
    ) -> Result<std::result::Result<(), String>> {
        let deadline = Instant::now() + patience;
        self.pump(&Ready::default())?;
        loop {
            if let Some(answer) = self.channel.as_mut().and_then(|channel| channel.take_answer()) {
                return Ok(answer.map_err(|why| ramet_protocol::printable(&why)));
            }
            if Instant::now() >= deadline {
                return Ok(Err(format!("its agent did not answer within {patience:?}")));
            }
            self.turn(Requests::Later, Some(deadline))?;
        }
    }

    /// Stops the guest, and hands over what it has already said and written.
    pub(super) fn wind_down(&mut self) {
        self.set_running(false);
        let board = self.machine.board();
        let deadline = Instant::now() + LAST_WORDS;
        self.console.flush(board);
        while !self.console.is_drained() && Instant::now() < deadline {
            let mut poll = Poll::default();
            poll.until(deadline);
            self.console.watch(&mut poll);
            let ready = poll.wait().unwrap_or_default();
            self.console.pump(board, &ready);
        }
        self.review();
    }
}
