//! Where calls are carried out: here, or by another `ramet` inside the emulated host.
//!
//! Calls name no host path. Their arguments are plain data, and files cross as streams.

mod remote;
pub mod service;
pub mod tunnel;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ramet_vmm::machine::Stop;
pub use remote::Remote;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::local::{BootFiles, FirstRequest, Local, NewVm};
use crate::name::Id;
use crate::{
    Check, Clones, Grants, Name, Policy, Port, RestoreOptions, Result, SnapshotInfo, VmInfo,
};

#[derive(Debug)]
pub enum Host {
    Native(Box<Local>),
    Emulated(Box<Remote>),
}

/// What a connection to a VM leads to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target {
    Agent,
    Console,
    /// Nothing crosses, and the connection ends when the VMM does.
    Lifetime,
}

/// For each method of [`Local`] listed: a variant of `Call`, a method of [`Host`], and an arm of the
/// service's dispatch. Uploads also take a reader, and downloads a writer.
macro_rules! calls {
    (
        plain { $($plain:ident($($pa:ident: $pt:ty),*) -> $po:ty;)* }
        uploads { $($up:ident($($ua:ident: $ut:ty),*) -> $uo:ty;)* }
        downloads { $($down:ident($($da:ident: $dt:ty),*);)* }
    ) => {
        #[derive(Serialize, Deserialize)]
        #[expect(non_camel_case_types, reason = "named after the methods")]
        #[expect(clippy::large_enum_variant, reason = "there is one at a time, and it is boxed")]
        enum Call {
            $($plain($($pt),*),)*
            $($up($($ut),*),)*
            $($down($($dt),*),)*
        }

        impl Host {
            $(pub fn $plain(&self, $($pa: $pt),*) -> Result<$po> {
                match self {
                    Self::Native(local) => local.$plain($($pa),*),
                    Self::Emulated(remote) => remote.call(Call::$plain($($pa),*)),
                }
            })*
            $(pub fn $up(&self, $($ua: $ut,)* input: &mut dyn Read) -> Result<$uo> {
                match self {
                    Self::Native(local) => local.$up($($ua,)* input),
                    Self::Emulated(remote) => remote.upload(Call::$up($($ua),*), input),
                }
            })*
            $(pub fn $down(&self, $($da: $dt,)* output: &mut dyn Write) -> Result<()> {
                match self {
                    Self::Native(local) => local.$down($($da,)* output),
                    Self::Emulated(remote) => remote.download(Call::$down($($da),*), output),
                }
            })*
        }

        impl Call {
            fn carry_out(self, local: &Local, caller: &UnixStream) -> std::io::Result<()> {
                use ramet_protocol::wire::send;
                match self {
                    $(Self::$plain($($pa),*) => send(caller, &local.$plain($($pa),*)),)*
                    $(Self::$up($($ua),*) => send(caller, &local.$up($($ua,)* &mut &*caller)),)*
                    $(Self::$down($($da),*) => {
                        service::download(caller, |to| local.$down($($da,)* to))
                    })*
                }
            }
        }
    };
}

calls! {
    plain {
        boot(new: NewVm) -> VmInfo;
        start(name: Name, stock: Option<BootFiles>, grants: Grants) -> VmInfo;
        clone_snapshot(name: Name, clones: Clones, options: RestoreOptions) -> Vec<VmInfo>;
        fork(name: Name, clones: Clones, options: RestoreOptions) -> Vec<VmInfo>;
        restore(vm: Name, name: Name, options: RestoreOptions) -> VmInfo;
        save(vm: Name, name: Name, replace: bool) -> SnapshotInfo;
        pause(name: Name) -> ();
        resume(name: Name) -> VmInfo;
        hibernate(name: Name) -> VmInfo;
        stop(name: Name, patience: Duration) -> bool;
        remove(name: Name, force: bool) -> ();
        discard(name: Name) -> Option<Stop>;
        list() -> Vec<VmInfo>;
        inspect(name: Name) -> VmInfo;
        boots_stock_kernel(name: Name) -> bool;
        list_snapshots() -> Vec<SnapshotInfo>;
        check_snapshot_name(name: Name, replace: bool) -> ();
        can_restore(name: Name) -> bool;
        inspect_snapshot(name: Name) -> SnapshotInfo;
        verify_snapshot(name: Name) -> ();
        remove_snapshot(name: Name) -> ();
        has_blob(name: Name) -> bool;
        has_disk(name: Name) -> bool;
        seal_disk(vm: Name, name: Name) -> ();
        remove_family(kind: String) -> ();
        find_layers(layers: Vec<Id>) -> Vec<Option<Name>>;
        record_ports(name: Name, ports: Vec<Port>) -> ();
        gc(dry_run: bool) -> Vec<String>;
        free_disk_bytes() -> u64;
        pin_snapshot(name: Name, holder: Name) -> Name;
        pins(holder: Name) -> Vec<Name>;
        set_grants(name: Name, grants: Grants) -> ();
        doctor() -> Vec<Check>;
        set_network(name: Name, policy: Option<Policy>) -> ();
    }
    uploads {
        put_blob(name: Name, size: u64) -> ();
        put_disk(name: Name, pages: u64) -> ();
        import(name: Name, replace: bool) -> SnapshotInfo;
        import_layers(name: Name, replace: bool, layers: Vec<(Id, Option<Name>)>, seal: Id) -> SnapshotInfo;
    }
    downloads {
        export(name: Name);
        export_state(name: Name);
        export_layer(name: Name, layer: Id);
        logs(name: Name);
    }
}

/// The first message to the service. All but `Call` keep the connection after their answer.
#[derive(Serialize, Deserialize)]
enum Request {
    Call(Box<Call>),
    Connect(Name, Target),
    Tunnel(Name),
    BootThrowaway(Box<NewVm>),
    Run(Name, Box<RestoreOptions>, FirstRequest),
}

impl Host {
    pub fn connect(&self, vm: Name, target: Target) -> Result<UnixStream> {
        match self {
            Self::Native(local) => local.connect(vm, target),
            Self::Emulated(remote) => Ok(remote.dial::<()>(Request::Connect(vm, target))?.1),
        }
    }

    /// The VM ends with the returned socket.
    pub fn boot_throwaway(&self, new: NewVm) -> Result<UnixStream> {
        match self {
            Self::Native(local) => local.boot_throwaway(new),
            Self::Emulated(remote) => {
                Ok(remote.dial::<()>(Request::BootThrowaway(Box::new(new)))?.1)
            }
        }
    }

    /// Returns the first stream, and the socket that the VM ends with.
    pub fn run(
        &self,
        name: Name,
        options: RestoreOptions,
        first: FirstRequest,
    ) -> Result<(VmInfo, UnixStream, UnixStream)> {
        match self {
            Self::Native(local) => local.run(name, options, first),
            Self::Emulated(remote) => {
                let (info, stream) = remote.dial(Request::Run(name, Box::new(options), first))?;
                Ok((info, stream.try_clone().cannot("keep a socket")?, stream))
            }
        }
    }
}
