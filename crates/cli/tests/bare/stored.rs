//! What released builds stored, which every later build must open.
//!
//! Each folder of `tests/stored` has a home and an archive. In the home, snapshot `parent` has
//! pages 0 to 3 filled with seed 1, and its `child` has 2 to 5 filled with seed 2. VM `sleeper` is
//! a hibernated clone that also gave page 9 seed 3. The archive is of `child`.

use std::path::Path;
use std::process::Command;

use crate::common::{Home, stdout};

/// Runs a command that needs the CPU that the files were made on. Any other host must get as far
/// as saying so, which takes reading the state.
fn runs_here(command: &mut Command) -> bool {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || said.contains("this host cannot run"), "{said}");
    output.status.success()
}

#[test]
fn each_released_format_opens_whole() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    for version in stored.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let home = Home::native();
        stdout(
            Command::new("tar")
                .arg("-xzf")
                .arg(version.join("home.tar.gz"))
                .current_dir(&home.path),
        );
        home.ok("snapshot verify parent");
        home.ok("snapshot verify child");
        assert_eq!(home.json("snapshot inspect child")["parent"], "parent");
        let sleeper = home.inspect("sleeper");
        assert_eq!([&sleeper["state"], &sleeper["snapshot"]], ["hibernated", "parent"]);

        let seeds = |line: &str| {
            let mut console = home.attach(line);
            [1, 2, 5, 6, 9].map(|page| console.peek(page).unwrap().unwrap())
        };
        if runs_here(home.command("snapshot import copy").arg(version.join("child.ramet"))) {
            assert_eq!(seeds("run parent"), [1, 1, 0, 0, 0]);
            assert_eq!([seeds("run child"), seeds("run copy")], [[1, 2, 2, 0, 0]; 2]);
        }
        if runs_here(&mut home.command("resume sleeper")) {
            assert_eq!(seeds("console sleeper"), [1, 2, 2, 0, 3]);
        }
    }
}
