//! The end of a call that is inside the emulated host: one process for each, with a socket on stdin.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ramet_cgroup::Entry;
use ramet_core::{Context, Name, Result};
use ramet_emulator::Version;
use ramet_net::Port;
use ramet_node::{Cleanup, HelperLinks, HelperPlan, Host, Node, Operation, Runtime, VmmStart};
use ramet_protocol::wire;
use ramet_spawn::{ForkedSpawner, SingleThreaded};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::emulator_link::call::{Call, Reply, Request};
use crate::emulator_link::tunnel;
use crate::job::Job;
use crate::runtime::ProcessRuntime;

const CHUNK: usize = 256 << 10;

/// `ramet __service`.
pub fn serve(mut config: Config, single_threaded: SingleThreaded) -> io::Result<()> {
    let caller = Arc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    Version::send(&*caller)?;
    Version::expect(&*caller)?;
    let Request { settings, log_filter, call } = wire::receive(&*caller)?;
    config.log = log_filter;
    // Under emulation a fork takes milliseconds, which most calls would not get back.
    if usually_starts_a_process(&call) {
        config.use_spawner(ForkedSpawner::fork::<Job>(single_threaded)?);
    }
    let runtime = ServiceRuntime { inside: ProcessRuntime::new(&config), caller: caller.clone() };
    let node = Node::new(config.home.clone(), settings, Arc::new(runtime));
    carry_out(call, &node, &config, &caller)
}

fn usually_starts_a_process(call: &Call) -> bool {
    matches!(
        call,
        Call::StartClones(..)
            | Call::Run(..)
            | Call::Discard(..)
            | Call::Change(_, Operation::Resume)
    )
}

fn carry_out(call: Call, node: &Node, config: &Config, caller: &UnixStream) -> io::Result<()> {
    let input = &mut &*caller;
    match call {
        Call::Boot(new) => reply(caller, node.boot(new)),
        Call::StartClones(source, clones, options) => {
            reply(caller, node.start_clones(source, clones, options))
        }
        Call::Run(snapshot, options, first) => match node.run(&snapshot, options, first) {
            Ok(started) => {
                reply(caller, Ok(&started.info))?;
                relay(caller, &started.first_stream)
            }
            Err(error) => reply::<()>(caller, Err(error)),
        },
        Call::Change(vm, operation) => reply(caller, node.change(&vm, operation)),
        Call::Stop(vm, timeout) => reply(caller, node.stop(&vm, timeout)),
        Call::Remove(vm, removal) => reply(caller, node.remove(&vm, removal)),
        Call::Discard(vm, teardown) => reply(caller, node.discard(&vm, teardown)),
        Call::List => reply(caller, node.list()),
        Call::Inspect(vm) => reply(caller, node.inspect(&vm)),
        Call::Connect(vm, endpoint) => reply_and_relay(caller, node.connect(&vm, endpoint)),
        Call::Logs(vm) => download(caller, |output| node.logs(&vm, output)),
        Call::Save(vm, snapshot, if_taken) => reply(caller, node.save(&vm, &snapshot, if_taken)),
        Call::Snapshots => reply(caller, node.snapshots()),
        Call::InspectSnapshot(snapshot) => reply(caller, node.inspect_snapshot(&snapshot)),
        Call::VerifySnapshot(snapshot) => reply(caller, node.verify_snapshot(&snapshot)),
        Call::RemoveSnapshot(snapshot) => reply(caller, node.remove_snapshot(&snapshot)),
        Call::PinSnapshot(snapshot, holder) => reply(caller, node.pin_snapshot(&snapshot, &holder)),
        Call::Pins(holder) => reply(caller, node.pins(&holder)),
        Call::Export(snapshot, what) => {
            download(caller, |output| node.export(&snapshot, what, output))
        }
        Call::Import(snapshot, if_taken, form) => {
            reply(caller, node.import(&snapshot, if_taken, form, input))
        }
        Call::PlanImport(snapshot, if_taken, layers) => {
            reply(caller, node.plan_import(&snapshot, if_taken, layers))
        }
        Call::Has(artifact) => reply(caller, node.has(artifact)),
        Call::PutBootFile(name, size) => reply(caller, node.put_boot_file(&name, size, input)),
        Call::PutDisk(name, pages) => reply(caller, node.put_disk(&name, pages, input)),
        Call::Build(new, product) => {
            let prepare = &mut |vm: &Name| ask_caller(caller, &Reply::Prepare(vm.clone()));
            reply(caller, node.build(new, product, prepare))
        }
        Call::RemoveProducts(kind) => reply(caller, node.remove_products(&kind)),
        Call::Gc(mode, current_initrd) => reply(caller, node.gc(mode, current_initrd)),
        Call::Doctor => reply(caller, node.doctor()),
        Call::FreeDiskBytes => reply(caller, node.free_disk_bytes()),
        Call::ConnectHelper(vm, kind) => {
            match ramet_node::connect_helper(&config.home, &vm, kind) {
                Ok(links) => {
                    reply(caller, Ok(()))?;
                    tunnel::run_inner_end(caller, links)
                }
                Err(error) => reply::<()>(caller, Err(error)),
            }
        }
        Call::DialAgent(vm) => reply_and_relay(caller, ramet_node::dial_agent(&config.home, &vm)),
    }
}

/// Starts VMMs in here, and has the caller start helpers on the real machine.
#[derive(Debug)]
struct ServiceRuntime {
    inside: ProcessRuntime,
    caller: Arc<UnixStream>,
}

impl Runtime for ServiceRuntime {
    fn start_vmm(&self, cgroup: Entry, log: File) -> Result<VmmStart> {
        self.inside.start_vmm(cgroup, log)
    }

    /// The caller connects the helper through a call of its own.
    fn start_helper(
        &self,
        vm: &Name,
        plan: HelperPlan,
        _cgroup: Option<File>,
        _connect: &dyn Fn() -> Result<HelperLinks>,
    ) -> Result<Vec<Port>> {
        ask_caller(&self.caller, &Reply::StartHelper(vm.clone(), plan))
    }

    fn start_cleanup(&self, cleanup: Cleanup) -> Result<()> {
        self.inside.start_cleanup(cleanup)
    }
}

fn ask_caller<T: DeserializeOwned>(caller: &UnixStream, question: &Reply) -> Result<T> {
    wire::send(caller, question)
        .and_then(|()| wire::receive(caller))
        .cannot("hear from the caller")?
}

fn reply<T: Serialize>(mut caller: &UnixStream, result: Result<T>) -> io::Result<()> {
    let mut bytes = Vec::new();
    wire::encode(&Reply::Done, &mut bytes);
    wire::encode(&result, &mut bytes);
    caller.write_all(&bytes)
}

fn reply_and_relay(caller: &UnixStream, stream: Result<UnixStream>) -> io::Result<()> {
    match stream {
        Ok(stream) => reply(caller, Ok(())).and_then(|()| relay(caller, &stream)),
        Err(error) => reply::<()>(caller, Err(error)),
    }
}

/// Copies both ways, and returns once the caller has gone. A throwaway VM lasts until then.
fn relay(caller: &UnixStream, stream: &UnixStream) -> io::Result<()> {
    let from_caller = caller.try_clone()?;
    let to_vm = stream.try_clone()?;
    std::thread::spawn(move || {
        // Once the VM stops listening, the caller's writes must not wait for it.
        if copy_and_close(&from_caller, &to_vm).is_err() {
            _ = io::copy(&mut &from_caller, &mut io::sink());
        }
    });
    _ = copy_and_close(stream, caller);
    // With no flags, only a hang-up ends the wait.
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(caller, PollFlags::empty())], None))?;
    Ok(())
}

fn copy_and_close(mut from: &UnixStream, mut to: &UnixStream) -> io::Result<()> {
    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
}

/// Sends what `produce` writes as chunks, and then how it went.
fn download(
    caller: &UnixStream,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> io::Result<()> {
    let mut chunks = BufWriter::with_capacity(CHUNK, Chunks(caller));
    let outcome = produce(&mut chunks);
    chunks.flush()?;
    reply(caller, outcome)
}

struct Chunks<'a>(&'a UnixStream);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        wire::send(self.0, &Reply::Output(chunk.into())).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
