//! `snapshot push` and `snapshot pull`.

use std::os::unix::fs::MetadataExt;

use crate::common::{Home, refusal, stdout};
use crate::registry::{Registry, flip};
use crate::{warm, warm_clone};

#[test]
fn a_child_is_pushed_and_pulled_as_only_its_difference() {
    let (home, registry) = (Home::linux(), Registry::start());
    let stored =
        || registry.blobs().iter().map(|blob| blob.metadata().unwrap().size()).sum::<u64>();
    let vm = warm_clone();
    vm.sh("echo child > /state; echo memory > /dev/shm/state");
    let (child, repository) = (vm.save(), format!("{}/snapshots", registry.address));

    let parent =
        stdout(&mut registry.ramet(&format!("snapshot push {} {repository}:parent", warm())));
    let (parent_bytes, base) = (stored(), registry.blobs().remove(0));
    stdout(&mut registry.ramet(&format!("snapshot push {child} {repository}:child")));
    assert!(stored() - parent_bytes < parent_bytes / 4, "{parent_bytes}, then {}", stored());
    refusal(&mut registry.ramet(&format!("run {repository}:child")), "snapshot pull");

    flip(&base);
    refusal(&mut registry.ramet(&format!("snapshot pull pulled-parent {parent}")), "cannot");
    home.refuses("snapshot inspect pulled-parent", "no snapshot named");
    flip(&base);
    stdout(&mut registry.ramet(&format!("snapshot pull pulled-parent {parent}")));

    // The child can come now only by sharing what its parent brought.
    flip(&base);
    stdout(&mut registry.ramet(&format!("snapshot pull pulled-child {repository}:child")));
    home.ok("snapshot rm pulled-parent");
    assert_eq!(home.sh("run pulled-child", "cat /state /dev/shm/state"), "child\nmemory");
}
