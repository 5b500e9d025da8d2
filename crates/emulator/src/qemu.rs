//! What the installed QEMU can be trusted with.

use std::process::{Command, Stdio};

pub const QEMU: &str = "qemu-system-x86_64";
/// With more than one CPU, 7.2 corrupts guests under load. Nothing between the two has been tried.
const FIRST_SOUND_WITH_MANY_CPUS: u32 = 10;
/// The most that has been tested.
const MAX_DEFAULT_CPUS: u32 = 2;

pub fn default_cpus() -> u32 {
    let banner = Command::new(QEMU).arg("--version").stdin(Stdio::null()).output();
    let banner = banner.map(|output| output.stdout).unwrap_or_default();
    let available = std::thread::available_parallelism().map_or(1, usize::from);
    cpus_for(&String::from_utf8_lossy(&banner), available.try_into().unwrap_or(u32::MAX))
}

fn cpus_for(banner: &str, available: u32) -> u32 {
    let major =
        banner.split_once("version ").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
    if major >= Some(FIRST_SOUND_WITH_MANY_CPUS) { available.min(MAX_DEFAULT_CPUS) } else { 1 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_qemu_that_is_known_to_be_sound_gets_more_than_one_cpu() {
        for (banner, available, expected) in [
            ("QEMU emulator version 7.2.22 (Debian 1:7.2)", 8, 1),
            ("QEMU emulator version 10.0.2 (Debian 1:10.0.2)", 8, 2),
            ("QEMU emulator version 10.0.2", 1, 1),
            ("", 8, 1),
        ] {
            assert_eq!(super::cpus_for(banner, available), expected, "{banner}");
        }
    }
}
