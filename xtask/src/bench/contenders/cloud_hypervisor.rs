//! Cloud Hypervisor at its fastest: no seccomp, core scheduling or virtio console, and restored
//! from its command line.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::api::{Api, socket_path};
use super::contender::{Contender, Mode};
use crate::bench::guest::Guest;
use crate::bench::payload::Payload;
use crate::bench::workload::{MEMORY_MIB, Question};

pub struct CloudHypervisor {
    binary: PathBuf,
    payload: Payload,
    /// Holds the warmed guest's snapshot.
    folder: PathBuf,
}

pub struct Vm {
    _guest: Guest,
    api: Api,
}

impl CloudHypervisor {
    pub fn prepare(binary: &Path, payload: &Payload, folder: PathBuf) -> Result<Self> {
        let this = Self { binary: binary.to_owned(), payload: payload.clone(), folder };
        this.boot()?.snapshot(&this.folder)?;
        Ok(this)
    }

    /// Boots and warms a guest.
    pub fn boot(&self) -> Result<Vm> {
        let socket = socket_path(&self.folder);
        let mut command = self.command();
        command.arg("--api-socket").arg(&socket).arg("--kernel").arg(&self.payload.kernel);
        if let Some(initrd) = &self.payload.initrd {
            command.arg("--initramfs").arg(initrd).arg("--cmdline");
            if let Some(disk) = &self.payload.disk {
                command.arg(Payload::cmdline_with_pci());
                command
                    .arg("--disk")
                    .arg(format!("path={},readonly=on,image_type=raw,sparse=off", disk.display()));
            } else {
                command.arg(Payload::CMDLINE);
            }
        }
        command.args(["--cpus", "boot=1,core_scheduling=off"]);
        command.args(["--memory", &format!("size={MEMORY_MIB}M")]);
        command.args(["--serial", "tty", "--console", "off"]);
        let mut guest = Guest::on_terminal(&mut command, Signal::KILL)?;
        guest.warm(&self.payload)?;
        Ok(Vm { _guest: guest, api: Api::connect(&socket)? })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(["--seccomp", "false"]);
        command
    }
}

impl Vm {
    /// Pauses the guest, saves it in `folder`, and resumes it.
    pub fn snapshot(&mut self, folder: &Path) -> Result<()> {
        self.api.call("PUT /api/v1/vm.pause", &Value::Null)?;
        self.api.call("PUT /api/v1/vm.snapshot", &json!({ "destination_url": url(folder) }))?;
        self.api.call("PUT /api/v1/vm.resume", &Value::Null)
    }
}

fn url(folder: &Path) -> String {
    format!("file://{}", folder.display())
}

impl Contender for CloudHypervisor {
    fn name(&self) -> &'static str {
        "Cloud Hypervisor"
    }

    fn supports(&self, _: Mode) -> bool {
        true
    }

    fn memory_file(&self) -> Result<PathBuf> {
        Ok(self.folder.join("memory-ranges"))
    }

    fn clone_and_ask(&self, mode: Mode, question: Question) -> Result<Guest> {
        let mode = match mode {
            Mode::Mmap => "copyonwrite",
            Mode::Copy => "copy",
            Mode::OnDemand => "ondemand",
        };
        let restore =
            format!("source_url={},memory_restore_mode={mode},resume=true", url(&self.folder));
        let mut guest =
            Guest::on_terminal(self.command().args(["--restore", &restore]), Signal::KILL)?;
        guest.ask(question)?;
        Ok(guest)
    }
}
