//! The VMM's side of [`crate::api`]: takes the manager's requests, and has the [`Vm`] carry them out.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use ramet_protocol::event_loop::{Interest, Source};
use ramet_protocol::ipc;
use serde::Serialize;

use super::seccomp::{self, Role};
use super::vm::Vm;
use super::{build, status};
use crate::api::{Answer, Built, Launch, Request};
use crate::error::{Error, Result};

/// A manager that stalls in the middle of a message must not stall the VM for good.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CLIENTS: usize = 256;

/// Runs the VM that arrives on `lifeline`, and ends the process with it.
pub fn main(lifeline: UnixStream) -> ! {
    let launch = ipc::receive::<Launch>(&lifeline).map_err(Error::Io);
    let mut vm = match launch.and_then(build::build) {
        Ok((vm, built)) => {
            tracing::debug!(timings_us = ?built.timings, built.landlock, "built the VM");
            // If the manager has gone, the first turn of the loop finds out.
            _ = ipc::send(&lifeline, &Answer::Ok(built));
            vm
        }
        Err(error) => {
            let error = status::explain(error);
            _ = ipc::send(&lifeline, &Answer::<Built>::Err(error.to_string()));
            status::exit(&error);
        }
    };
    // This runs while the manager sets the VM's limits. No request is read before it.
    if let Err(error) = seccomp::filter_thread(Role::Main { status: status::descriptor() }) {
        status::exit(&error.into());
    }
    vm.lifeline = Some(Arc::new(Source::new(lifeline)));
    let mut server = Server { vm, listener: None, clients: Vec::new() };
    let error = loop {
        if let Err(error) = server.serve() {
            break error;
        }
    };
    server.vm.wind_down();
    let error = status::explain(error);
    tracing::debug!("the VM ends: {error}");
    status::exit(&error)
}

struct Server {
    vm: Vm,
    listener: Option<Source<UnixListener>>,
    /// Connections that have yet to send a request.
    clients: Vec<Source<UnixStream>>,
}

impl Server {
    /// Waits for requests, and serves them. An error ends the VM.
    fn serve(&mut self) -> Result<()> {
        let lifeline = self.vm.lifeline.clone();
        let ready = self.vm.wait_and_pump(|list| {
            if let Some(lifeline) = &lifeline {
                list.watch(lifeline, Interest::IN);
            }
            if let Some(listener) = &self.listener {
                list.watch(listener, Interest::IN);
            }
            for client in &self.clients {
                list.watch(client, Interest::IN);
            }
        })?;
        if let Some(lifeline) = lifeline.filter(|lifeline| ready.readable(lifeline)) {
            let request = ipc::receive(&lifeline)?;
            self.answer(request, &lifeline)?;
        }
        let asking: Vec<_> = self.clients.extract_if(.., |client| ready.readable(client)).collect();
        for client in asking {
            self.serve_client(client)?;
        }
        if let Some(listener) = self.listener.as_ref().filter(|listener| ready.readable(listener))
            && let Ok((client, _)) = listener.accept()
            && self.clients.len() < MAX_CLIENTS
        {
            client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
            client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
            self.clients.push(Source::new(client));
        }
        Ok(())
    }

    /// A connection carries one request, or any number of rewinds.
    fn serve_client(&mut self, client: Source<UnixStream>) -> Result<()> {
        match ipc::receive(&client) {
            Ok(Request::Console) => self.vm.attach_console(client.into_inner()),
            Ok(Request::Agent) => self.vm.attach_agent(client.into_inner()),
            Ok(request @ Request::Rewind(_)) => {
                self.answer(request, &client)?;
                self.clients.push(client);
                Ok(())
            }
            Ok(request) => self.answer(request, &client),
            // The answer starts with our version, which tells a client of another what is wrong.
            Err(error) => reply::<()>(&client, Err(error.into())),
        }
    }

    fn answer(&mut self, request: Request, to: &UnixStream) -> Result<()> {
        tracing::debug!("asked to {}", request.action());
        let vm = &mut self.vm;
        match request {
            Request::Begin(wiring, generation) => {
                self.listener = Some(Source::new(wiring.listener.take()));
                let first_stream = wiring.first_stream.map(ipc::Fd::take);
                reply(to, fatal(vm.begin(wiring.log.take(), first_stream, generation)))
            }
            Request::Detach => {
                vm.lifeline = None;
                reply(to, Ok(()))
            }
            Request::Pause => reply(to, vm.pause()),
            Request::Resume => reply(to, vm.resume()),
            Request::Flush => reply(to, vm.flush()),
            Request::TakeDiskReads => reply(to, Ok(vm.take_disk_reads())),
            Request::Capture(capture) => reply(to, vm.capture(&capture)),
            Request::Rewind(_) if !vm.can_rewind() => {
                let refusal = Error::Refused("only a VM that is mapped from a snapshot rewinds");
                reply::<()>(to, Err(refusal))
            }
            Request::Rewind(generation) => reply(to, fatal(vm.rewind(generation))),
            Request::Shutdown => reply(to, vm.shut_down()),
            Request::AttachLink(link) => reply(to, vm.attach_link(link.take())),
            Request::End => Err(Error::fatal("it was removed")),
            Request::Agent | Request::Console => Ok(()),
        }
    }
}

/// After these steps fail, the guest is in no state to go on.
fn fatal(result: Result<()>) -> Result<()> {
    result.map_err(|error| match error {
        Error::Stopped(_) => error,
        other => Error::fatal(other),
    })
}

/// Tells the manager how it went, and passes on an error that ends the VM.
fn reply<T: Serialize>(to: &UnixStream, result: Result<T>) -> Result<()> {
    let result = result.map_err(status::explain);
    // A manager that has died leaves things for the next one to put right.
    _ = ipc::send(to, &result.as_ref().map_err(ToString::to_string));
    match result {
        Err(error @ Error::Stopped(_)) => Err(error),
        Err(error) => {
            tracing::debug!("a request failed: {error}");
            Ok(())
        }
        Ok(_) => Ok(()),
    }
}
