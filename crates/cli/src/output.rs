//! Results on stdout. Errors, warnings and progress on stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ramet_manager::{Progress, VmInfo};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::wording;

/// As in Docker, this status is Ramet's own failure, and never a command's.
pub const FAILURE: u8 = 125;
/// The exit code that a shell gives for that signal.
const KILLED_BY_SIGPIPE: u8 = 141;

/// Prints an error, and returns the exit code for it.
pub fn report(error: &anyhow::Error) -> u8 {
    // As for any program whose reader has gone, there is nothing to say.
    if is_from_a_reader_that_has_gone(error) {
        return KILLED_BY_SIGPIPE;
    }
    note(wording::describe(error));
    FAILURE
}

fn is_from_a_reader_that_has_gone(error: &anyhow::Error) -> bool {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.kind() == io::ErrorKind::BrokenPipe;
    }
    // The library's errors are text, since they cross to and from the emulated host. The pipe that
    // broke could also be one of its own, which is worth reporting.
    format!("{error:#}").contains(&Errno::PIPE.to_string()) && has_hung_up(io::stdout())
}

fn has_hung_up(stream: impl AsFd) -> bool {
    // Errors and hang-ups are reported without being asked for.
    let mut watched = [PollFd::new(&stream, PollFlags::empty())];
    rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

pub fn note(message: impl Display) {
    _ = writeln!(io::stderr(), "ramet: {message}");
}

pub fn line(text: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// The cells of `header` and of each row are separated by tabs.
pub fn table(header: &str, rows: impl IntoIterator<Item = String>) -> Result<()> {
    let mut table = tabwriter::TabWriter::new(io::stdout());
    [header.into()].into_iter().chain(rows).try_for_each(|row| writeln!(table, "{row}"))?;
    Ok(table.flush()?)
}

/// Prints the names of new VMs, and what they were not granted.
pub fn started(vms: &[VmInfo]) -> Result<()> {
    if let Some(first) = vms.first() {
        warn_of_fallback(first);
    }
    for vm in vms {
        tell_picked_ports(vm);
    }
    vms.iter().try_for_each(|vm| line(&vm.name))
}

/// Prints the ports that were asked for as 0.
pub fn tell_picked_ports(vm: &VmInfo) {
    for (_, port) in
        vm.requested_ports.iter().zip(&vm.ports).filter(|(asked, _)| asked.host.port() == 0)
    {
        note(format_args!("{} leads to port {} of {}", port.host, port.guest, vm.name));
    }
}

pub fn warn_of_fallback(vm: &VmInfo) {
    if let Some(restore) = &vm.restore
        && let Some(reason) = &restore.fallback
    {
        note(format_args!("restored by {}, not {}: {reason}", restore.mode, restore.requested));
    }
}

pub fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}

pub fn micros(micros: u64) -> String {
    format!("{:.1?}", Duration::from_micros(micros))
}

/// A spinner, on a terminal. Its thread has ended by the time that a step has.
pub fn progress() -> Progress {
    let shown = Arc::new(Mutex::new(None::<ProgressBar>));
    let metered = shown.clone();
    Progress::new(move |step| {
        let mut shown = shown.lock().expect("no holder panics");
        if let Some(bar) = shown.take() {
            bar.disable_steady_tick();
            bar.finish_and_clear();
        }
        if let Some(step) = step.filter(|_| io::stderr().is_terminal()) {
            let style = ProgressStyle::with_template("{spinner} {msg} {elapsed:.dim}");
            let bar = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            shown
                .insert(bar.with_message(step.to_owned()))
                .enable_steady_tick(Duration::from_millis(100));
        }
    })
    .with_meter(move |done, total| {
        let Some(bar) = &*metered.lock().expect("no holder panics") else { return };
        if bar.length().is_none() {
            let style = ProgressStyle::with_template(
                "{spinner} {msg} {bar:24} {bytes}/{total_bytes} {elapsed:.dim}",
            );
            bar.set_style(style.expect("the template is valid"));
            bar.set_length(total);
        }
        bar.set_position(done);
    })
}
