//! The caller's end of a call into the emulated host.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_core::{Context, Error, Id, Name, Result};
use ramet_net::Port;
use ramet_node::{
    Artifact, Check, CloneSource, Clones, Ending, Endpoint, FirstRequest, HelperPlan, Host, NewVm,
    Operation, Product, Removal, RestoreOptions, Runtime, SnapshotInfo, Started, Teardown, VmInfo,
};
use ramet_protocol::wire;
use ramet_store::archive::{Export, Import};
use ramet_store::{IfTaken, sweep};
use serde::de::DeserializeOwned;

use crate::emulator_link::call::{Call, Reply};
use crate::emulator_link::connector::{Connector, HEAR_BACK, receive_result};
use crate::emulator_link::tunnel::OuterTunnel;
use crate::job::Job;
use crate::runtime::ProcessRuntime;

#[derive(Debug)]
pub struct EmulatedHost {
    connector: Connector,
    /// Starts the helpers of its VMs, on this machine.
    runtime: ProcessRuntime,
}

/// What a call may need of its caller, besides helpers.
enum Callback<'a> {
    None,
    Output(&'a mut dyn Write),
    Prepare(&'a mut dyn FnMut(&Name) -> Result<()>),
}

impl EmulatedHost {
    pub fn new(connector: Connector, runtime: ProcessRuntime) -> Self {
        Self { connector, runtime }
    }

    fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.finish(&self.connector.send(call)?, Callback::None)
    }

    fn upload<T: DeserializeOwned>(&self, call: Call, input: &mut dyn Read) -> Result<T> {
        let mut stream = self.connector.send(call)?;
        // Whether it was our input or their end that failed, the answer says what came of it.
        _ = io::copy(input, &mut stream);
        _ = stream.shutdown(Shutdown::Write);
        self.finish(&stream, Callback::None)
    }

    /// Does what the service asks, until it gives the call's result.
    fn finish<T: DeserializeOwned>(
        &self,
        stream: &UnixStream,
        mut callback: Callback,
    ) -> Result<T> {
        loop {
            match (wire::receive(stream).cannot(HEAR_BACK)?, &mut callback) {
                (Reply::Done, _) => return receive_result(stream),
                (Reply::Output(bytes), Callback::Output(output)) => {
                    output.write_all(&bytes).cannot("write the output")?;
                }
                (Reply::StartHelper(vm, plan), _) => {
                    wire::send(stream, &self.start_helper(&vm, plan)).cannot(HEAR_BACK)?;
                }
                (Reply::Prepare(vm), Callback::Prepare(prepare)) => {
                    let prepared = prepare(&vm);
                    // Our own error says more than that the service has gone.
                    if let Err(lost) = wire::send(stream, &prepared) {
                        return prepared.and(Err(lost).cannot(HEAR_BACK));
                    }
                }
                _ => return Err(Error::failed("the emulated host answered out of turn")),
            }
        }
    }

    fn start_helper(&self, vm: &Name, plan: HelperPlan) -> Result<Vec<Port>> {
        let kind = plan.kind();
        self.runtime.start_helper(vm, plan, None, &|| {
            let stream = self.connector.open_stream(Call::ConnectHelper(vm.clone(), kind))?;
            let (tunnel, links) = OuterTunnel::new(stream, kind).cannot("make a tunnel")?;
            self.runtime.spawn("a tunnel", Job::Tunnel(tunnel), None)?;
            Ok(links)
        })
    }
}

impl Host for EmulatedHost {
    fn boot(&self, new: NewVm) -> Result<VmInfo> {
        self.call(Call::Boot(new))
    }

    fn start_clones(
        &self,
        source: CloneSource,
        clones: Clones,
        options: RestoreOptions,
    ) -> Result<Vec<VmInfo>> {
        self.call(Call::StartClones(source, clones, options))
    }

    fn run(
        &self,
        snapshot: &Name,
        options: RestoreOptions,
        first: FirstRequest,
    ) -> Result<Started> {
        let lifeline = self.connector.send(Call::Run(snapshot.clone(), options, first))?;
        let info = self.finish(&lifeline, Callback::None)?;
        Ok(Started { info, first_stream: lifeline.try_clone().cannot("keep a socket")?, lifeline })
    }

    fn change(&self, vm: &Name, operation: Operation) -> Result<VmInfo> {
        self.call(Call::Change(vm.clone(), operation))
    }

    fn stop(&self, vm: &Name, timeout: Duration) -> Result<bool> {
        self.call(Call::Stop(vm.clone(), timeout))
    }

    fn remove(&self, vm: &Name, removal: Removal) -> Result<()> {
        self.call(Call::Remove(vm.clone(), removal))
    }

    fn discard(&self, vm: &Name, teardown: Teardown) -> Result<Ending> {
        self.call(Call::Discard(vm.clone(), teardown))
    }

    fn list(&self) -> Result<Vec<VmInfo>> {
        self.call(Call::List)
    }

    fn inspect(&self, vm: &Name) -> Result<VmInfo> {
        self.call(Call::Inspect(vm.clone()))
    }

    fn connect(&self, vm: &Name, endpoint: Endpoint) -> Result<UnixStream> {
        let stream = self.connector.send(Call::Connect(vm.clone(), endpoint))?;
        self.finish::<()>(&stream, Callback::None)?;
        Ok(stream)
    }

    fn logs(&self, vm: &Name, output: &mut dyn Write) -> Result<()> {
        self.finish(&self.connector.send(Call::Logs(vm.clone()))?, Callback::Output(output))
    }

    fn save(&self, vm: &Name, snapshot: &Name, if_taken: IfTaken) -> Result<SnapshotInfo> {
        self.call(Call::Save(vm.clone(), snapshot.clone(), if_taken))
    }

    fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        self.call(Call::Snapshots)
    }

    fn inspect_snapshot(&self, snapshot: &Name) -> Result<SnapshotInfo> {
        self.call(Call::InspectSnapshot(snapshot.clone()))
    }

    fn verify_snapshot(&self, snapshot: &Name) -> Result<()> {
        self.call(Call::VerifySnapshot(snapshot.clone()))
    }

    fn remove_snapshot(&self, snapshot: &Name) -> Result<()> {
        self.call(Call::RemoveSnapshot(snapshot.clone()))
    }

    fn pin_snapshot(&self, snapshot: &Name, holder: &Name) -> Result<Name> {
        self.call(Call::PinSnapshot(snapshot.clone(), holder.clone()))
    }

    fn pins(&self, holder: &Name) -> Result<Vec<Name>> {
        self.call(Call::Pins(holder.clone()))
    }

    fn export(&self, snapshot: &Name, what: Export, output: &mut dyn Write) -> Result<()> {
        let stream = self.connector.send(Call::Export(snapshot.clone(), what))?;
        self.finish(&stream, Callback::Output(output))
    }

    fn import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        form: Import,
        input: &mut dyn Read,
    ) -> Result<SnapshotInfo> {
        self.upload(Call::Import(snapshot.clone(), if_taken, form), input)
    }

    fn plan_import(
        &self,
        snapshot: &Name,
        if_taken: IfTaken,
        layers: Vec<Id>,
    ) -> Result<Vec<Option<Name>>> {
        self.call(Call::PlanImport(snapshot.clone(), if_taken, layers))
    }

    fn has(&self, artifact: Artifact) -> Result<bool> {
        self.call(Call::Has(artifact))
    }

    fn put_boot_file(&self, name: &Name, size: u64, input: &mut dyn Read) -> Result<()> {
        self.upload(Call::PutBootFile(name.clone(), size), input)
    }

    fn put_disk(&self, name: &Name, pages: u64, input: &mut dyn Read) -> Result<()> {
        self.upload(Call::PutDisk(name.clone(), pages), input)
    }

    fn build(
        &self,
        new: NewVm,
        product: Product,
        prepare: &mut dyn FnMut(&Name) -> Result<()>,
    ) -> Result<()> {
        self.finish(&self.connector.send(Call::Build(new, product))?, Callback::Prepare(prepare))
    }

    fn remove_products(&self, kind: &str) -> Result<()> {
        self.call(Call::RemoveProducts(kind.into()))
    }

    fn gc(&self, mode: sweep::Mode, current_initrd: Option<Name>) -> Result<Vec<String>> {
        self.call(Call::Gc(mode, current_initrd))
    }

    fn doctor(&self) -> Result<Vec<Check>> {
        self.call(Call::Doctor)
    }

    fn free_disk_bytes(&self) -> Result<u64> {
        self.call(Call::FreeDiskBytes)
    }
}
