//! Firecracker at its fastest: no jailer, no seccomp, and memory mapped from the snapshot's file.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::json;

use super::api::{Api, socket_path};
use super::contender::{Contender, Mode};
use crate::bench::guest::Guest;
use crate::bench::payload::Payload;
use crate::bench::process;
use crate::bench::workload::{MEMORY_MIB, Question};

pub struct Firecracker {
    binary: PathBuf,
    payload: Payload,
    /// Holds the warmed guest's snapshot.
    folder: PathBuf,
}

pub struct Vm {
    guest: Guest,
    api: Api,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub enum Capture {
    Full,
    Diff,
}

/// Where the tool that merges diff snapshots is looked for.
pub fn snapshot_editor(firecracker: &Path) -> PathBuf {
    firecracker.with_file_name("snapshot-editor")
}

impl Firecracker {
    pub fn prepare(binary: &Path, payload: &Payload, folder: PathBuf) -> Result<Self> {
        let this = Self { binary: binary.to_owned(), payload: payload.clone(), folder };
        this.boot()?.snapshot(Capture::Full, &this.folder)?;
        Ok(this)
    }

    /// Boots and warms a guest.
    pub fn boot(&self) -> Result<Vm> {
        let mut vm = self.spawn()?;
        let Payload { kernel, initrd, disk, .. } = &self.payload;
        let source = json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": Payload::CMDLINE });
        vm.api.call("PUT /boot-source", &source)?;
        if let Some(disk) = disk {
            let drive = json!({ "drive_id": "root", "path_on_host": disk, "is_root_device": false, "is_read_only": true });
            vm.api.call("PUT /drives/root", &drive)?;
        }
        let shape = json!({ "vcpu_count": 1, "mem_size_mib": MEMORY_MIB });
        vm.api.call("PUT /machine-config", &shape)?;
        vm.api.call("PUT /actions", &json!({ "action_type": "InstanceStart" }))?;
        vm.guest.warm(&self.payload)?;
        Ok(vm)
    }

    /// A clone that has answered `question`, and is ready for this kind of capture.
    pub fn clone_for(&self, capture: Capture, question: Question) -> Result<Vm> {
        self.restore(&self.folder, capture, question)
    }

    pub fn can_merge(&self) -> bool {
        snapshot_editor(&self.binary).exists()
    }

    /// Copies the warmed guest's memory into `folder`, as the base for a merge.
    pub fn copy_base(&self, folder: &Path) -> Result<()> {
        fs::copy(self.folder.join("memory"), folder.join("base"))?;
        Ok(())
    }

    /// Merges the diff snapshot in `folder` into the base there, and restores the result.
    pub fn merge_and_restore(&self, folder: &Path, question: Question) -> Result<Vm> {
        let base = folder.join("base");
        let memory = folder.join("memory");
        let mut editor = Command::new(snapshot_editor(&self.binary));
        editor.args(["edit-memory", "rebase", "--memory-path"]).arg(&base);
        process::output(editor.arg("--diff-path").arg(&memory))?;
        fs::rename(base, memory)?;
        self.restore(folder, Capture::Full, question)
    }

    fn restore(&self, snapshot: &Path, next: Capture, question: Question) -> Result<Vm> {
        let mut vm = self.spawn()?;
        question.send(&mut vm.guest.probe)?;
        let load = json!({
            "snapshot_path": snapshot.join("state"),
            "mem_backend": { "backend_type": "File", "backend_path": snapshot.join("memory") },
            "track_dirty_pages": next == Capture::Diff,
            "resume_vm": true,
        });
        vm.api.call("PUT /snapshot/load", &load)?;
        vm.guest.expect(question)?;
        Ok(vm)
    }

    fn spawn(&self) -> Result<Vm> {
        let socket = socket_path(&self.folder);
        let mut command = Command::new(&self.binary);
        command.args(["--no-seccomp", "--log-path", "/dev/stderr", "--api-sock"]).arg(&socket);
        let mut guest = Guest::on_pipes(command.stderr(Stdio::piped()), Signal::KILL)?;
        // The log says when the socket is there, so waiting takes neither a sleep nor a core.
        let mut log = BufReader::new(guest.process.child.stderr.as_mut().context("no stderr")?);
        let mut said = String::new();
        while !said.contains("Listening on API socket") && !said.contains("API server started") {
            ensure!(log.read_line(&mut said)? > 0, "Firecracker did not start: {said}");
        }
        Ok(Vm { guest, api: Api::connect(&socket)? })
    }
}

impl Vm {
    /// Pauses the guest, saves it in `folder`, and resumes it.
    pub fn snapshot(&mut self, capture: Capture, folder: &Path) -> Result<()> {
        self.api.call("PATCH /vm", &json!({ "state": "Paused" }))?;
        let create = json!({
            "snapshot_type": capture,
            "snapshot_path": folder.join("state"),
            "mem_file_path": folder.join("memory"),
        });
        self.api.call("PUT /snapshot/create", &create)?;
        self.api.call("PATCH /vm", &json!({ "state": "Resumed" }))
    }
}

impl Contender for Firecracker {
    fn name(&self) -> &'static str {
        "Firecracker"
    }

    /// It cannot copy, and leaves on-demand paging to a handler that the user must supply.
    fn supports(&self, mode: Mode) -> bool {
        mode == Mode::Mmap
    }

    fn memory_file(&self) -> Result<PathBuf> {
        Ok(self.folder.join("memory"))
    }

    fn clone_and_ask(&self, _: Mode, question: Question) -> Result<Guest> {
        Ok(self.clone_for(Capture::Full, question)?.guest)
    }
}
