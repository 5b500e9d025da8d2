//! Whether systemd will end a VM when its user logs out, or when the job that started it is over.

use std::path::Path;

use crate::hierarchy::Hierarchy;
use crate::membership::Membership;

const LINGER_FOLDER: &str = "/var/lib/systemd/linger";
const LOGIND_SETTINGS: &str = "/etc/systemd/logind.conf";

/// When VMs that are started now will be ended, and the fix. Nothing if they will last.
pub fn what_ends_vms(hierarchy: Option<&Hierarchy>) -> Option<String> {
    if !Path::new("/run/systemd/system").exists() {
        return None;
    }
    let cgroup = match hierarchy {
        Some(Hierarchy::V2 { folder }) => folder.clone(),
        // systemd keeps track of processes in a hierarchy that VMs then do not leave.
        Some(Hierarchy::V1 { .. }) | None => {
            let membership = Membership::of_this_process();
            membership.path("name=systemd").or(membership.path(""))?.into()
        }
    };
    fate(&cgroup.to_string_lossy(), user_lingers, logind_kills_processes)
}

fn fate(cgroup: &str, lingers: fn() -> bool, kills_at_logout: fn() -> bool) -> Option<String> {
    const LINGER: &str = "run `loginctl enable-linger`";
    let unit = cgroup.rsplit('/').next()?;
    if cgroup.contains("/user@") {
        (!lingers()).then(|| format!("VMs end when you log out; to keep them, {LINGER}"))
    } else if unit.starts_with("session-") {
        let fix = format!("set KillUserProcesses=no in {LOGIND_SETTINGS}");
        kills_at_logout().then(|| format!("VMs end when you log out; to keep them, {fix}"))
    } else {
        unit.ends_with(".service").then(|| {
            format!(
                "VMs may end when {unit} stops; to keep them, {LINGER}, or give it KillMode=process"
            )
        })
    }
}

fn user_lingers() -> bool {
    let user = std::env::var_os("LOGNAME").or_else(|| std::env::var_os("USER"));
    user.is_some_and(|user| !user.is_empty() && Path::new(LINGER_FOLDER).join(user).exists())
}

/// Distributions build systemd with this off.
fn logind_kills_processes() -> bool {
    let drop_ins =
        std::fs::read_dir(format!("{LOGIND_SETTINGS}.d")).into_iter().flatten().flatten();
    let mut files: Vec<_> = drop_ins.map(|entry| entry.path()).collect();
    files.sort();
    files.insert(0, LOGIND_SETTINGS.into());
    let settings = files.iter().flat_map(std::fs::read_to_string).collect::<Vec<_>>().join("\n");
    let last =
        settings.lines().rev().find_map(|line| line.trim().strip_prefix("KillUserProcesses"));
    last.is_some_and(|value| ["yes", "true", "on", "1"].contains(&value.trim_matches([' ', '='])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_place_that_systemd_cleans_up_is_named_with_its_fix() {
        const MANAGER: &str = "user.slice/user-7.slice/user@7.service/ramet-0";
        const SESSION: &str = "user.slice/user-7.slice/session-3.scope";
        let yes: fn() -> bool = || true;
        let no: fn() -> bool = || false;
        for (cgroup, lingers, kills, fix) in [
            (MANAGER, no, no, Some("enable-linger")),
            (MANAGER, yes, yes, None),
            (SESSION, no, no, None),
            (SESSION, yes, yes, Some("KillUserProcesses=no")),
            ("system.slice/job.service", no, no, Some("when job.service stops")),
            ("/sys/fs/cgroup/ramet-0", no, yes, None),
        ] {
            let said = fate(cgroup, lingers, kills);
            assert_eq!(said.is_some(), fix.is_some(), "{cgroup}: {said:?}");
            assert!(said.unwrap_or_default().contains(fix.unwrap_or_default()), "{cgroup}");
        }
    }
}
