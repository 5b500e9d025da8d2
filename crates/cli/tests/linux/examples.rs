//! The examples that need no server.

#[expect(dead_code, reason = "its `main` would open the user's own home")]
#[path = "../../../../examples/first_clone.rs"]
mod first_clone;
#[expect(dead_code, reason = "its `main` would open the user's own home")]
#[path = "../../../../examples/rewind_loop.rs"]
mod rewind_loop;

use std::path::Path;
use std::process::Command;

use crate::EXAMPLES;
use crate::common::{BINARY, Home, stdout};

#[test]
fn the_first_example_makes_the_same_folder_in_each_episode() {
    first_clone::episodes(&Home::linux().api()).unwrap();
}

#[test]
fn the_fan_out_example_runs_each_test_in_a_clean_clone() {
    let (ramet, folder) = (Home::linux().command(""), Path::new(BINARY).parent().unwrap());
    let mut script = Command::new(Path::new(EXAMPLES).join("fan_out.sh"));
    script.envs(ramet.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
    assert_eq!(stdout(&mut script), "ok insert\nok delete\nok count\nok drop");
}

#[test]
fn the_rewind_example_learns_the_rewarded_action() {
    assert_eq!(rewind_loop::train(&Home::linux().api(), 6).unwrap(), "sort -u");
}
