//! `ramet doctor`.

use crate::common::{Home, stdout};

#[test]
fn doctor_ends_by_starting_a_guest_and_its_report_holds_nothing_private() {
    let home = Home::linux();
    let checks = home.json("doctor --json");
    let last = checks.as_array().unwrap().last().unwrap();
    assert!(last["name"] == "guest" && last["ok"] == true, "{checks}");

    let report = stdout(home.command("doctor --report").env("RAMET_API_KEY", "hunter2"));
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert!(report.contains(release.trim()) && report.contains("guests boot Linux"), "{report}");
    assert!(
        !report.contains("hunter2") && !report.contains(home.path.to_str().unwrap()),
        "{report}"
    );
}
