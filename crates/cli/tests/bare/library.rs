//! `ramet-bare`, which is what runs on Windows, has the same snapshots as the `ramet` command.

use std::fs::{self, File};
use std::sync::Arc;

use ramet_bare::whp::Whp;
use ramet_bare::{BareVm, Boot, Layout, Snapshot};
use ramet_probe::Probe;
use ramet_whp_model::Model;

use crate::common::{Home, probe_image};
use crate::{FILLED, filled};

#[test]
fn a_snapshot_goes_from_the_command_to_the_library_and_back() {
    let home = Home::native();
    let snapshots = home.path.join("snapshots");
    let parent = Snapshot::open(snapshots.join(filled(&home, ""))).unwrap();
    let kvm = ramet_bare::system_hypervisor().unwrap();
    let mut probe = Probe::new(BareVm::restore(&kvm, &parent, None).unwrap());
    probe.fill(0..100, 2).unwrap();
    probe.stream().save(snapshots.join("child")).unwrap();

    let mut clone = home.attach("run child");
    assert_eq!(clone.check(0..100, 2).unwrap(), 0);
    assert_eq!(clone.check(100..FILLED.end, 1).unwrap(), 0);
}

#[test]
fn a_snapshot_from_whp_is_sound_here_and_says_which_hypervisor_it_needs() {
    let home = Home::native();
    let snapshots = home.path.join("snapshots");
    fs::create_dir_all(&snapshots).unwrap();
    let whp = Whp::new(Arc::new(Model::default())).unwrap();
    let boot = Boot { kernel: &File::open(probe_image()).unwrap(), initrd: None, cmdline: "" };
    let mut probe = Probe::new(BareVm::boot(&whp, Layout::plain(64 << 20), 1, boot).unwrap());
    probe.ping().unwrap();
    probe.stream().save(snapshots.join("windows")).unwrap();

    home.ok("snapshot verify windows");
    home.refuses("run windows", "needs the whp hypervisor (this is kvm)");
}
