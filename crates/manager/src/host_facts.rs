//! What a bug report needs to know of a machine.
//!
//! Each fact is chosen by name. None is an address, a host name, a login or a variable of the
//! environment.

use std::path::Path;

use crate::config::Config;

pub fn gather(config: &Config) -> Vec<(&'static str, String)> {
    let cpu = |name| field("/proc/cpuinfo", name, ':');
    let is_container = ["/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io"]
        .iter()
        .any(|marker| Path::new(marker).exists());
    let file_system =
        rustix::fs::statfs(&config.home).map(|status| format!("{:#x}", status.f_type));
    let Config { host, cpu_model, cpu_fence, arm_at_spawn, offline, .. } = config;
    let cpu_fence = cpu_fence.as_ref().map_or("none".into(), ToString::to_string);
    let settings = format!(
        "host={host} cpu_model={cpu_model} cpu_fence={cpu_fence} arm_at_spawn={arm_at_spawn} offline={offline}"
    );
    vec![
        ("ramet", env!("CARGO_PKG_VERSION").into()),
        ("static binary", ramet_image::is_static_binary().to_string()),
        ("settings", settings),
        ("system", field("/etc/os-release", "PRETTY_NAME", '=')),
        ("linux", text("/proc/sys/kernel/osrelease")),
        ("container", is_container.to_string()),
        ("root", rustix::process::geteuid().is_root().to_string()),
        ("seccomp mode", field("/proc/self/status", "Seccomp", ':')),
        ("cgroup v2 controllers", text("/sys/fs/cgroup/cgroup.controllers")),
        ("home file system", file_system.unwrap_or_default()),
        ("memory", field("/proc/meminfo", "MemTotal", ':')),
        ("huge pages", text("/sys/kernel/mm/transparent_hugepage/enabled")),
        ("clock source", text("/sys/devices/system/clocksource/clocksource0/current_clocksource")),
        ("cpus", std::thread::available_parallelism().map_or(0, usize::from).to_string()),
        ("cpu", cpu("model name")),
        ("cpu signature", ["cpu family", "model", "stepping"].map(cpu).join("/")),
        ("microcode", cpu("microcode")),
        ("cpu flags", cpu("flags")),
    ]
}

fn text(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// The value on the first line of a file that has this name.
fn field(path: &str, name: &str, separator: char) -> String {
    let text = text(path);
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    let value = fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value);
    value.trim().trim_matches('"').into()
}
