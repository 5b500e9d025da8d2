//! The ways a guest ends.

use std::fmt::Display;
use std::time::Duration;

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::system::{RebootCommand, reboot};

use crate::support::{wait_for, warn};

const GRACE_PERIOD: Duration = Duration::from_secs(2);

pub fn fail(why: impl Display) -> ! {
    warn(why);
    rustix::fs::sync();
    power_off()
}

pub fn shut_down() -> ! {
    for signal in [Signal::TERM, Signal::KILL] {
        // "Group 1" is how `kill` spells every process but init.
        _ = rustix::process::kill_process_group(Pid::INIT, signal);
        _ = wait_for(GRACE_PERIOD, || all_reaped().then_some(()));
    }
    rustix::fs::sync();
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap_or_default();
    let on_disks = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        let device = fields.next()?;
        let mount_point = fields.next()?;
        device.starts_with("/dev/").then_some(mount_point)
    });
    for at in on_disks.filter(|at| *at != "/").chain(["/"]) {
        if let Err(error) = mount_remount(at, MountFlags::RDONLY, "") {
            warn(format_args!("cannot make {at} read-only: {error}"));
        }
    }
    power_off()
}

fn all_reaped() -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            other => return matches!(other, Err(Errno::CHILD)),
        }
    }
}

fn power_off() -> ! {
    _ = rustix::termios::tcdrain(std::io::stderr());
    _ = reboot(RebootCommand::PowerOff);
    // The kernel panics when init exits, which the host also notices.
    std::process::exit(1)
}
