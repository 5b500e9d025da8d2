//! The event loop, and the answers to the host's control messages.

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;

use ramet_protocol::VERSION;
use ramet_protocol::control::{Control, Wake};
use ramet_protocol::event_loop::{EventLoop, Ready, WatchList};
use ramet_protocol::mux::{Mux, Notice, Side};

use crate::children::Reaper;
use crate::connections::Connections;
use crate::flush::Flush;
use crate::identity::{self, IdentityFiles};
use crate::launch::Launcher;
use crate::network::Network;
use crate::port::Port;
use crate::session::Sessions;
use crate::support::Context;
use crate::workloads::Workloads;
use crate::{boot, hooks, memory};

pub struct Agent {
    event_loop: EventLoop,
    port: Port,
    mux: Mux,
    reaper: Reaper,
    workloads: Workloads,
    identity_files: IdentityFiles,
    network: Network,
    launcher: Launcher,
    sessions: Sessions,
    frozen: Option<FrozenState>,
    /// The flush whose answer the host has not had yet.
    flush: Option<Flush>,
}

/// What a restore will need, found once while nothing can change it, not again in every clone.
#[derive(Default)]
struct FrozenState {
    hooks: Vec<PathBuf>,
    connections: Option<Connections>,
}

impl Agent {
    pub fn boot() -> io::Result<Self> {
        let workloads = Workloads::create(boot::set_up()?)?;
        Ok(Self {
            event_loop: EventLoop::new().cannot("create the event loop")?,
            mux: Mux::new(Side::Guest),
            reaper: Reaper::new()?,
            identity_files: IdentityFiles::mount()?,
            network: Network::start()?,
            launcher: Launcher::new(workloads.open_procs_file()?)?,
            workloads,
            sessions: Sessions::default(),
            frozen: None,
            flush: None,
            port: Port::open()?,
        })
    }

    /// Returns when the host asks for a shutdown.
    pub fn serve(mut self) -> io::Result<()> {
        loop {
            let ready = self.wait()?;
            if let Some(flush) = self.flush.take_if(|flush| flush.is_done(&ready)) {
                self.answer_flush(flush.outcome());
            }
            self.port.receive(&mut self.mux, &ready)?;
            while let Some(notice) = self.mux.next_notice().cannot("understand the host")? {
                match notice {
                    Notice::Opened(stream) => self.sessions.open(stream),
                    Notice::Control(message) => {
                        if self.handle_control(message)?.is_break() {
                            return self.workloads.thaw();
                        }
                    }
                }
            }
            if self.frozen.is_none() {
                self.reaper.reap(&ready, |pid, exit| self.sessions.process_ended(pid, &exit));
                self.sessions.pump(&mut self.mux, &ready, &self.launcher);
            }
            self.port.send(&mut self.mux)?;
        }
    }

    fn wait(&mut self) -> io::Result<Ready> {
        let mut list = WatchList::default();
        self.port.watch(&self.mux, &mut list);
        if let Some(flush) = &self.flush {
            flush.watch(&mut list);
        }
        if self.frozen.is_none() {
            self.reaper.watch(&mut list);
            self.sessions.watch(&self.mux, &mut list);
        }
        self.event_loop.wait(list).cannot("wait for events")
    }

    fn handle_control(&mut self, message: Control) -> io::Result<ControlFlow<()>> {
        match message {
            Control::Wake(wake) => {
                let outcome = self.wake(*wake).map(|()| VERSION).map_err(|why| why.to_string());
                if outcome.is_err() {
                    // No command that waits behind a failed wake may start.
                    self.frozen = Some(FrozenState::default());
                }
                self.mux.control(Control::Awake(outcome));
            }
            Control::Flush => {
                self.abandon_flush();
                match Flush::start() {
                    Ok(flush) => self.flush = Some(flush),
                    Err(error) => self.answer_flush(Err(error)),
                }
            }
            Control::Freeze => {
                self.abandon_flush();
                let outcome = self.freeze().map_err(|why| why.to_string());
                self.mux.control(Control::Frozen(outcome));
            }
            Control::Thaw => {
                self.frozen = None;
                self.mux.release();
                self.workloads.thaw()?;
            }
            Control::Shutdown => return Ok(ControlFlow::Break(())),
            Control::Awake(_) | Control::Frozen(_) | Control::Flushed(_) => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn answer_flush(&mut self, outcome: io::Result<()>) {
        self.mux.control(Control::Flushed(outcome.map_err(|why| why.to_string())));
    }

    /// The host expects answers in order, so a flush that is still running must be answered before
    /// the next question is.
    fn abandon_flush(&mut self) {
        if self.flush.take().is_some() {
            self.answer_flush(Err(io::Error::other("the flush has not finished")));
        }
    }

    fn freeze(&mut self) -> io::Result<()> {
        self.workloads.freeze()?;
        let connections = self.network.outside_connections();
        self.frozen = Some(FrozenState { hooks: hooks::list(), connections });
        self.mux.hold();
        Ok(())
    }

    fn wake(&mut self, wake: Wake) -> io::Result<()> {
        let frozen = self.frozen.take().unwrap_or_default();
        self.mux.new_epoch();
        self.flush = None;
        self.sessions.abandon_all();
        self.identity_files.reseed(wake.entropy)?;
        if let Some(time) = wake.clock {
            identity::set_clock(time)?;
        }
        if let Some(identity) = &wake.identity {
            self.identity_files.set_identity(identity)?;
        }
        if let Some(defaults) = wake.defaults {
            self.launcher.defaults = defaults;
        }
        wake.added_memory.iter().try_for_each(memory::await_online)?;
        if let Some(connections) = frozen.connections {
            connections.reset();
        }
        self.network.set(wake.network)?;
        self.workloads.thaw()?;
        if wake.identity.is_some() {
            for hook in &frozen.hooks {
                hooks::run(hook, &self.launcher)?;
            }
        }
        Ok(())
    }
}
