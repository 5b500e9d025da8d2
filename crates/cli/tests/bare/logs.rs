//! What Ramet logs of its own work.

use crate::common::{Console, Home};
use crate::damage::unprotect;
use crate::{FILLED, files_of, filled};

#[test]
fn verbose_logs_the_steps_of_a_command_and_of_its_vmm() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let clone = |flags: &str| home.command(&format!("clone {snapshot} {flags}"));
    let stderr = |command: &mut std::process::Command| {
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };

    assert_eq!(stderr(&mut clone("--name quiet")), "");
    assert!(!home.ok("logs quiet").contains("vmm.log"));
    assert!(stderr(&mut clone("--name loud --verbose")).contains("Launched"));
    assert!(home.ok("logs loud").contains("--- vmm.log ---"));
    assert!(stderr(clone("").env("RAMET_LOG", "ramet_node=debug")).contains("Launched"));
    assert_eq!(stderr(clone("").env("RAMET_LOG", "ramet_net=debug")), "");
}

#[test]
fn a_run_whose_vmm_fails_prints_the_end_of_its_log() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let mut run = home.command(&format!("run {snapshot} --restore-mode ondemand --verbose"));
    let mut console = Console::spawn(run.stderr(std::process::Stdio::piped()));
    console.ping().unwrap();
    unprotect(&files_of(&home, &snapshot)[1]).set_len(4 << 20).unwrap();
    assert!(console.check(FILLED, 1).is_err());

    let said = std::io::read_to_string(console.child.stderr.take().unwrap()).unwrap();
    assert!(said.contains("asked to run the guest") && said.contains(".layer"), "{said}");
}
