//! `ramet.exe`, on the system's WHP. Under Wine that is the model.
#![cfg(windows)]

use std::process::Command;

const FIX: &str = "Enable-WindowsOptionalFeature -Online -FeatureName HypervisorPlatform";

/// Returns the exit code, and all that it printed. It must leave no temporary file.
fn ramet(arguments: &str) -> (i32, String) {
    let temporary = tempfile::Builder::new().prefix("José's files ").tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ramet"));
    let output = command.args(arguments.split(' ')).env("TMP", temporary.path()).output().unwrap();
    assert_eq!(temporary.path().read_dir().unwrap().count(), 0);
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

/// For each clone in this mode: its memory, and what was registered before and after resume.
fn registrations(said: &str, mode: &str) -> Vec<String> {
    let without_time = |cell: &str| cell.rsplit_once(", ").unwrap().0.to_owned();
    let rows = said.lines().map(|line| {
        line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect::<Vec<_>>()
    });
    let rows = rows.filter(|cells| cells.first() == Some(&mode));
    rows.map(|row| format!("{}: {}; {}", row[1], without_time(row[3]), without_time(row[4])))
        .collect()
}

#[test]
fn the_demo_shows_both_modes_and_what_each_registers() {
    let (code, said) = ramet("demo --memory 128MiB");
    assert!(code == 0 && said.contains("None sees another's writes"), "{said}");
    let grown = "256.0 MiB: 2 calls, 256.0 MiB; 0 calls, 0 B";
    let eager = ["128.0 MiB: 1 call, 128.0 MiB; 0 calls, 0 B", grown, grown];
    assert_eq!(registrations(&said, "eager"), eager);
    let grown = "256.0 MiB: 1 call, 2.0 MiB; 32 calls, 64.0 MiB";
    let lazy = ["128.0 MiB: 1 call, 2.0 MiB; 32 calls, 64.0 MiB", grown, grown];
    assert_eq!(registrations(&said, "lazy"), lazy);
}

#[test]
fn the_demo_shows_only_the_mode_that_is_asked_for() {
    let (code, said) = ramet("demo --memory 66m --registration lazy");
    let rows = ["eager", "lazy"].map(|mode| registrations(&said, mode).len());
    assert_eq!((code, rows), (0, [0, 3]), "{said}");
}

#[test]
fn the_doctor_clones_a_guest() {
    let (code, said) = ramet("doctor");
    assert!(code == 0 && said.contains("ran in clones") && !said.contains("NO"), "{said}");
}

#[test]
fn bad_arguments_and_linux_commands_are_refused_with_the_reason() {
    for (arguments, reason) in [
        ("run builtin -- true", "need Linux or WSL2"),
        ("snapshot ls --json", "there is no `ramet snapshot` on Windows"),
        ("demo --memory lots", "write a size like 512M"),
        ("demo --memory 512", "from 64 MiB to 64 GiB, not 512 bytes"),
        ("demo --memory 64G", "128 MiB to grow by"),
        ("demo --registration soon", "write lazy or eager"),
    ] {
        let (code, said) = ramet(arguments);
        assert!(code == 125 && said.contains(reason), "{arguments}: {said}");
    }
}

#[test]
#[ignore = "needs a Windows without WHP, which .ci/windows has"]
fn without_whp_each_command_gives_the_fix() {
    for (command, expected_code) in [("doctor", 0), ("demo", 125)] {
        let (code, said) = ramet(command);
        assert!(code == expected_code && said.contains(FIX), "{command}: {said}");
    }
}
