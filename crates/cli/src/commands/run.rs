//! `ramet run` and `ramet exec`.

use std::ffi::OsString;

use anyhow::{Result, bail};
use ramet_manager::{
    CpuModel, ErrorKind, Event, Name, Process, Program, Ramet, RestoreOptions,
    Session as FirstStream, Shape,
};

use crate::feedback;
use crate::flags::{ExecFlags, RestoreFlags};
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    exec: ExecFlags,
    #[command(flatten)]
    copies: super::copy::CopyFlags,
    /// With an image: the vCPUs of its template [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<u8>,
    /// With an image: the CPU that its template sees [default: host]
    #[arg(long, value_name = "host|baseline")]
    cpu_model: Option<CpuModel>,
    /// A snapshot or, if none has this name, an image
    #[arg(value_name = "IMAGE|SNAPSHOT")]
    source: String,
    /// The command [default: the image's]
    #[arg(last = true, value_name = "CMD")]
    argv: Vec<OsString>,
    #[command(flatten)]
    restore: RestoreFlags,
}

impl Run {
    pub fn run(self, ramet: &Ramet) -> Result<u8> {
        let options = RestoreOptions::from(self.restore);
        let has_command = !self.argv.is_empty();
        let command =
            ramet_manager::Exec { program: Program::Entrypoint, ..self.exec.command(self.argv) };
        let timeout = command.timeout;
        // With files to copy in first, the command cannot be the one that waits for the guest.
        let nothing = ramet_manager::Exec {
            argv: vec!["nothing".into()],
            program: Program::Tool,
            ..Default::default()
        };
        let first = if self.copies.any_in() { &nothing } else { &command };
        let input = self.exec.interactive || self.exec.tty;
        let start = |snapshot: &Name, options| ramet.run(snapshot, options, first.clone(), input);

        let shape = Shape {
            cpus: self.cpus,
            cpu_model: self.cpu_model,
            memory: options.memory,
            ..Default::default()
        };
        let run = start_from(ramet, &self.source, &shape, options, start)?;

        feedback::warn_of_fallback(&run.info);
        feedback::tell_picked_ports(&run.info);
        let vm = &run.info.name;
        let resize = self.exec.tty.then(|| (ramet.clone(), vm.clone()));
        let session = Session::begin(Some(run.vm), resize)?;
        match run.session {
            FirstStream::Process(mut process) => {
                if self.copies.any_in() {
                    self.copies.copy_in(ramet, vm)?;
                    process = ramet.exec(vm, command)?;
                    if !input {
                        drop(process.stdin()?);
                    }
                }
                session.command_then(process, &self.exec, || self.copies.copy_out(ramet, vm))
            }
            FirstStream::Console(_) if has_command || timeout.is_some() || self.copies.any() => {
                bail!(
                    "{} is bare, and runs no commands; leave out the command, copies and --timeout",
                    self.source
                )
            }
            FirstStream::Console(console) => session.console(console),
        }
    }
}

/// Gives `start` the snapshot named `source` or, if there is none, the template of that image.
fn start_from<T>(
    ramet: &Ramet,
    source: &str,
    shape: &Shape,
    options: RestoreOptions,
    start: impl Fn(&Name, RestoreOptions) -> ramet_manager::Result<T>,
) -> Result<T> {
    let snapshot = source.parse::<Name>().ok();
    if let Some(name) = &snapshot {
        let flag = shape.cpus.map(|_| "--cpus").or(shape.cpu_model.map(|_| "--cpu-model"));
        if let Some(flag) = flag.filter(|_| ramet.inspect_snapshot(name).is_ok()) {
            bail!("{name} is a snapshot, whose vCPUs were fixed at boot; leave out {flag}");
        }
        match start(name, options.clone()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return Ok(outcome?),
        }
    }
    match ramet.with_template(source, shape, &options, |template| start(template, options.clone()))
    {
        Err(error) if snapshot.is_some() && source != "builtin" => {
            let as_image = crate::wording::describe_library_error(&error);
            bail!("there is no snapshot named {source}, and as an image: {as_image}")
        }
        started => Ok(started??),
    }
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    exec: ExecFlags,
    /// Leave the command running, in clones too, and print its process id
    #[arg(short, long, conflicts_with_all = ["interactive", "tty"])]
    detach: bool,
    vm: Name,
    #[arg(last = true, required = true, value_name = "CMD")]
    argv: Vec<OsString>,
}

impl Exec {
    pub fn run(self, ramet: &Ramet) -> Result<u8> {
        let command = ramet_manager::Exec { detach: self.detach, ..self.exec.command(self.argv) };
        let mut process = ramet.exec(&self.vm, command)?;
        if !self.detach {
            return attend(process, &self.exec, Some((ramet.clone(), self.vm)));
        }
        match process.next_event()? {
            Event::Started { pid } => output::line(pid).map(|()| 0),
            Event::Ended(exit) => {
                if let Some(message) = exit.message() {
                    output::note(message);
                }
                Ok(exit.code())
            }
            _ => bail!("the guest's agent did not say that the command had started"),
        }
    }
}

/// Stays with a command until it ends, and returns its exit code.
pub fn attend(process: Process, flags: &ExecFlags, vm: Option<(Ramet, Name)>) -> Result<u8> {
    if !flags.interactive && !flags.tty {
        drop(process.stdin()?);
    }
    Session::begin(None, vm.filter(|_| flags.tty))?.command(process, flags)
}
