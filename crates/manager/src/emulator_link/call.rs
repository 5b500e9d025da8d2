//! What crosses between a caller and the service inside the emulated host.
//!
//! A change to any of it needs a new [`ramet_emulator::Version`].

use std::time::Duration;

use ramet_core::{Id, Name};
use ramet_node::{
    Artifact, CloneSource, Clones, Endpoint, FirstRequest, HelperKind, HelperPlan, NewVm,
    Operation, Product, Removal, RestoreOptions, Settings, Teardown,
};
use ramet_store::archive::{Export, Import};
use ramet_store::{IfTaken, sweep};
use serde::{Deserialize, Serialize};

/// The caller's first message. What a call uploads follows it.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub settings: Settings,
    pub log_filter: Option<String>,
    pub call: Call,
}

/// One for each method of [`ramet_node::Host`], with its arguments, and two that helpers make.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Boot(NewVm),
    StartClones(CloneSource, Clones, RestoreOptions),
    /// The connection then carries the first stream, and the VM ends with it.
    Run(Name, RestoreOptions, FirstRequest),
    Change(Name, Operation),
    Stop(Name, Duration),
    Remove(Name, Removal),
    Discard(Name, Teardown),
    List,
    Inspect(Name),
    /// The connection then carries the stream.
    Connect(Name, Endpoint),
    Logs(Name),
    Save(Name, Name, IfTaken),
    Snapshots,
    InspectSnapshot(Name),
    VerifySnapshot(Name),
    RemoveSnapshot(Name),
    PinSnapshot(Name, Name),
    Pins(Name),
    Export(Name, Export),
    Import(Name, IfTaken, Import),
    PlanImport(Name, IfTaken, Vec<Id>),
    Has(Artifact),
    PutBootFile(Name, u64),
    PutDisk(Name, u64),
    Build(NewVm, Product),
    RemoveProducts(String),
    Gc(sweep::Mode, Option<Name>),
    Doctor,
    FreeDiskBytes,
    /// The connection then carries a [tunnel](super::tunnel).
    ConnectHelper(Name, HelperKind),
    /// Like `Connect`, and puts nothing right, so that it starts no helper.
    DialAgent(Name),
}

/// What the service sends while it works on a call.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// A part of what the call writes.
    Output(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The caller starts a helper on its own machine, and sends back the ports that it bound.
    StartHelper(Name, HelperPlan),
    /// The caller works in the VM of a build, and sends back how that went.
    Prepare(Name),
    /// The call's result follows.
    Done,
}
