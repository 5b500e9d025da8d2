//! One VM's folder, and its record as it was at one moment.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ramet_cgroup::Cgroup;
use ramet_core::{Advice, Context, Error, ErrorKind, Name, Result, found};
use ramet_protocol::{ipc, printable};
use ramet_snapshot::PAGE;
use ramet_store::Folder;
use rustix::fs::OFlags;

use crate::info::{VmInfo, timestamp};
use crate::record::Record;
use crate::record_file::{self, Copies};
use crate::state::{Action, Recovery, VmmIs};
use crate::vmm::{SOCKET, STATUS, Vmm};

pub const RECORD: &str = "record";
/// A second name of the record, which it has until it is first synced or its VM first stops.
pub const UNSYNCED: &str = "unsynced";
/// What the guest wrote to COM1, and what its network denied.
pub const CONSOLE_LOG: &str = "log";
pub const OVERLAY: &str = "disk";
pub const VMM_LOG: &str = "vmm.log";
pub const NETWORK_LOG: &str = "network.log";
pub const PORTS_LOG: &str = "ports.log";
const PROCESS_LOGS: [&str; 3] = [VMM_LOG, NETWORK_LOG, PORTS_LOG];
/// A process's log is started afresh once it is this long.
const MAX_KEPT_LOG: u64 = 128 << 10;
const LOG_TAIL_LINES: usize = 12;

/// Nothing stops it from changing, unless it is part of a [`LockedVm`](crate::locked::LockedVm).
#[derive(Debug)]
pub struct Vm {
    pub name: Name,
    pub folder: Folder,
    pub record: Record,
    pub copies: Copies,
}

pub fn folder_path(home: &Path, name: &Name) -> PathBuf {
    home.join("vms").join(name.as_str())
}

pub fn open_folder(home: &Path, name: &Name) -> Result<Folder> {
    let path = folder_path(home, name);
    match Folder::open(path.clone()) {
        Ok(folder) => Ok(folder),
        Err(_) if matches!(found(path.symlink_metadata()), Ok(None)) => Err(missing(name)),
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
            Err(missing(name))
        }
        Err(error) => Err(damaged(name, format_args!("cannot open {}: {error}", path.display()))),
    }
}

pub fn missing(name: &Name) -> Error {
    Error::new(ErrorKind::NotFound, format_args!("there is no VM named {name}"))
        .advise(Advice::ListVms)
}

pub fn damaged(name: &Name, cause: impl std::fmt::Display) -> Error {
    Error::failed(format_args!("VM {name} is damaged: {cause}"))
        .advise(Advice::RemoveByForce(name.to_string()))
}

/// The VMM of a folder whose record may be unreadable.
pub fn any_vmm(folder: &Folder) -> Vmm<'_> {
    Vmm { folder, version: ipc::VERSION }
}

/// What is in a VM's folder.
pub enum Stored {
    Vm(Box<Vm>),
    /// The host went down before the record had reached its disk. The VM had nothing to keep yet.
    NeverWritten(Folder),
}

impl Vm {
    /// Reads the record as it is stored, and puts nothing right.
    pub fn read(name: &Name, folder: Folder) -> Result<Stored> {
        let read = || record_file::read(&folder.read_only(RECORD)?);
        let cause = match read() {
            Ok(Some((record, copies))) => {
                return Ok(Stored::Vm(Box::new(Self {
                    name: name.clone(),
                    folder,
                    record,
                    copies,
                })));
            }
            Ok(None) if folder.contains(UNSYNCED).unwrap_or(false) && !is_listening(&folder) => {
                return Ok(Stored::NeverWritten(folder));
            }
            Ok(None) => "it is empty".into(),
            Err(error) => error.to_string(),
        };
        if !folder.is_in_place().unwrap_or(true) {
            return Err(missing(name));
        }
        Err(damaged(name, format_args!("cannot read {}/{RECORD}: {cause}", folder.path.display())))
    }

    /// Like [`Self::read`], by name.
    pub fn peek(home: &Path, name: &Name) -> Result<Self> {
        match Self::read(name, open_folder(home, name)?)? {
            Stored::Vm(vm) => Ok(*vm),
            Stored::NeverWritten(_) => Err(missing(name)),
        }
    }

    pub fn vmm(&self) -> Vmm<'_> {
        Vmm { folder: &self.folder, version: self.record.vmm_version }
    }

    /// What would put it right, if its lock is free. An error means that this cannot be known.
    pub fn recovery(&self) -> Result<Option<Recovery>> {
        let Record { state, lifetime, .. } = self.record;
        let vmm = if self.vmm().pid()?.is_some() { VmmIs::Alive } else { VmmIs::Gone };
        let has_status = || self.folder.contains(STATUS).unwrap_or(false);
        if state.is_live() && vmm == VmmIs::Gone && !has_status() && is_listening(&self.folder) {
            return Err(damaged(&self.name, "it is running, and its status file is missing"));
        }
        let recovery = state.recovery(lifetime, vmm);
        if recovery == Some(Recovery::Remove) && self.copies == Copies::OneIsDamaged {
            return Err(damaged(&self.name, "a slot of its record is, and the other may be older"));
        }
        Ok(recovery)
    }

    pub fn permit(&self, action: Action) -> Result<()> {
        let Record { state, reason, vmm_version, .. } = &self.record;
        state.permit(action, &self.name).map_err(|refusal| match reason {
            Some(reason) => refusal.append(format_args!(" ({reason})")),
            None => refusal,
        })?;
        if state.is_live() && *vmm_version > ipc::VERSION && action != Action::Stop {
            return Err(Error::failed(format_args!(
                "a newer Ramet runs {}; use that one on it, or stop and start it",
                self.name
            )));
        }
        Ok(())
    }

    pub fn info(&self) -> Result<VmInfo> {
        let Record { spec, cgroup, state, grants, .. } = &self.record;
        let is_live = state.is_live();
        let snapshot = self.record.restored_from.as_ref().and_then(|from| from.name.clone());
        let confinement = is_live.then(|| ramet_vmm::process::measures(self.record.landlock));
        let damaged = (self.copies == Copies::OneIsDamaged)
            .then(|| "one of the two copies of its record is damaged; the other is in use".into());
        Ok(VmInfo {
            name: self.name.clone(),
            state: *state,
            reason: self.record.reason.clone(),
            waiting: None,
            damaged,
            pid: self.vmm().pid()?.map(|pid| pid.as_raw_pid().cast_unsigned()),
            created: timestamp(self.record.created),
            image: spec.image(),
            snapshot: snapshot.filter(|name| !name.is_internal()),
            cpus: spec.vcpus,
            cpu_model: spec.cpu_model,
            memory_bytes: spec.layout.bytes(),
            max_memory_bytes: spec.layout.capacity,
            disk_bytes: spec.disk_pages() * PAGE,
            disk_limits: grants.disk,
            stock_kernel: spec.boot.stock,
            generation_id: self.record.generation.to_string(),
            cgroup: cgroup.as_ref().ok().filter(|_| is_live).map(Cgroup::cpu_folder),
            uncapped: cgroup.as_ref().err().cloned(),
            cpu: grants.cpu.policy(spec.vcpus)?,
            network: grants.network.clone(),
            requested_ports: grants.ports.clone(),
            ports: if is_live { self.record.ports.clone() } else { Vec::new() },
            confinement: confinement.unwrap_or_default(),
            restore: self.record.restore.clone(),
            timings_us: self.record.timings.iter().cloned().collect(),
            usage: None,
        })
    }

    /// Whether a write is waiting for room on the host. A VMM locks its overlay for that time.
    pub fn disk_is_waiting(&self) -> bool {
        self.folder.read_only(OVERLAY).is_ok_and(|overlay| overlay.try_lock_shared().is_err())
    }

    /// Why its VMM is no longer there.
    pub fn why_vmm_ended(&self) -> String {
        if let Some(stop) = self.vmm().stop_reason() {
            return stop.to_string();
        }
        let log = self.read_text(VMM_LOG);
        match log.lines().rfind(|line| line.contains("panicked at")) {
            Some(panic) => format!("its VMM crashed: {}", printable(panic)),
            None => "its VMM was killed, or the host went down".into(),
        }
    }

    /// Opens the log of a VMM or a helper, for a new process to append to.
    pub fn open_process_log(&self, name: &str) -> Result<std::fs::File> {
        let open = || {
            let log = self.folder.writable(name, OFlags::APPEND)?;
            if log.metadata()?.len() > MAX_KEPT_LOG {
                log.set_len(0)?;
            }
            io::Result::Ok(log)
        };
        open().cannot("open the VM's log")
    }

    /// Writes the console's log, and then those of the VMM and the helpers.
    pub fn copy_logs(&self, output: &mut dyn Write) -> io::Result<()> {
        if let Some(mut console) = found(self.folder.read_only(CONSOLE_LOG))? {
            io::copy(&mut console, output)?;
        }
        for name in PROCESS_LOGS {
            let log = self.read_text(name);
            if !log.is_empty() {
                write!(output, "\n--- {name} ---\n{log}")?;
            }
        }
        Ok(())
    }

    /// The last lines in the logs of the VMM and the helpers, made safe to print.
    pub fn process_log_tail(&self) -> String {
        let logs = PROCESS_LOGS.map(|name| self.read_text(name));
        let tails = logs.iter().map(|log| last_lines(&log.lines().collect::<Vec<_>>()));
        tails.filter(|tail| !tail.is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// The console's lines up to a kernel panic, or else its last ones, made safe to print.
    pub fn console_tail(&self) -> String {
        let log = self.read_text(CONSOLE_LOG);
        let lines: Vec<_> = log.lines().collect();
        let panic = lines.iter().position(|line| line.contains("Kernel panic"));
        last_lines(&lines[..panic.map_or(lines.len(), |at| at + 1)])
    }

    /// A log that cannot be read is empty.
    fn read_text(&self, name: &str) -> String {
        const MAX_BYTES: usize = 4 << 20;
        String::from_utf8_lossy(&self.folder.read(name, MAX_BYTES).unwrap_or_default()).into_owned()
    }
}

fn last_lines(lines: &[&str]) -> String {
    printable(&lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n"))
}

fn is_listening(folder: &Folder) -> bool {
    std::os::unix::net::UnixStream::connect(folder.short_path(SOCKET)).is_ok()
}
