//! Templates take in the parts of an image that their clones read.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use ramet_manager::{Clones, Exec, Name, Shape};
use tempfile::TempDir;

use crate::common::{Home, stdout, unique};

const MIB: usize = 1 << 20;
/// Reads the files that are its arguments, and prints their sum and how many MiB that took from
/// the disk.
const READ: &str = "sectors() { awk '{ print $3 }' /sys/block/vda/stat; }; before=$(sectors)
    echo $(cat \"$@\" | md5sum | cut -c 1-32) $((($(sectors) - before) / 2048))";

/// BusyBox, a hook that counts its runs, and these files with as many MiB.
fn image(files: &[(&str, usize)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let home = Home::linux();
    let vm = crate::warm_clone();
    for folder in ["bin", "etc/ramet/post-clone.d"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    home.ok(&format!("cp {}:/bin/busybox {}/bin/busybox", vm.name, root.path().display()));
    for applet in ["sh", "cat", "md5sum", "awk", "cut", "true", "wc", "dd"] {
        symlink("busybox", root.path().join("bin").join(applet)).unwrap();
    }
    let hook = root.path().join("etc/ramet/post-clone.d/count");
    fs::write(&hook, "#!/bin/sh\necho ran >>/hook-runs\n").unwrap();
    fs::set_permissions(hook, fs::Permissions::from_mode(0o755)).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for (name, mib) in files {
        let mut bytes = vec![0; mib * MIB];
        random.fill(&mut bytes);
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), bytes).unwrap();
    }
    root
}

/// The sum of the files, and the MiB that a new clone had to read for them.
fn read(source: &str, files: &str) -> (String, u32) {
    read_in(&format!("run {source}"), files)
}

fn read_in(line: &str, files: &str) -> (String, u32) {
    let mut command = Home::linux().command(&format!("{line} -- sh -c"));
    let said = stdout(command.args([READ, "sh"]).args(files.split(' ')));
    let (sum, mib) = said.split_once(' ').unwrap();
    (sum.into(), mib.parse().unwrap())
}

fn shape() -> Shape {
    Shape { memory: Some(128 << 20), ..Default::default() }
}

/// A `run` returns before its VMM has ended. `rm` waits for that, and so for the VMM's list.
fn teach(image: &Path, script: &str) -> String {
    let api = Home::linux().api();
    let template = api.template(image.to_str().unwrap(), &shape()).unwrap();
    let clone = api.clone_snapshot(&template, Clones::Count(1), Default::default());
    let name = clone.unwrap().remove(0).name;
    let said = Home::linux().sh(&format!("exec {name}"), script);
    api.remove(&name, true).unwrap();
    said
}

#[test]
fn later_clones_find_what_earlier_ones_read_and_nothing_that_they_wrote() {
    let root = image(&[("deep/in/a/folder/first", 3), ("bin/second", 3), ("other/unread", 3)]);
    let source = format!("{} --memory 128M", root.path().display());
    let wanted = "/deep/in/a/folder/first /bin/second";
    let overwrite = "dd if=/dev/zero of=/bin/second bs=1M count=1 conv=notrunc,fsync 2>/dev/null";
    let script = format!("cat {wanted} | md5sum | cut -c 1-32; {overwrite}");
    let sum = teach(root.path(), &script);

    assert_eq!(read(&source, wanted), (sum, 0));
    assert_eq!(Home::linux().sh(&format!("run {source}"), "wc -l </hook-runs"), "1");
    assert_eq!(read(&source, "/other/unread").1, 3);
}

#[test]
fn a_template_preloads_half_of_its_memory_at_most() {
    let root = image(&[("first", 3), ("large", 62), ("last", 3)]);
    teach(root.path(), "cat /first /large /last >/dev/null");
    let source = format!("{} --memory 128M", root.path().display());
    assert_eq!(["/first", "/last"].map(|file| read(&source, file).1), [0, 3]);
}

#[test]
fn a_users_own_snapshot_preloads_nothing() {
    let (home, root) = (Home::linux(), image(&[("file", 3)]));
    let own = home.start_one(&format!("boot own {} --memory 128M", root.path().display())).save();
    let before = home.json(&format!("snapshot inspect {own}"));
    home.start_one(&format!("clone {own}")).sh("cat /file >/dev/null");
    assert_eq!(read(&own, "/file").1, 3);
    assert_eq!(home.json(&format!("snapshot inspect {own}")), before);
}

/// This is how a server holds its templates, and what a loop of episodes does.
#[test]
fn rewinds_teach_a_pinned_template_and_a_run_can_still_go_back_to_it() {
    let (home, root) = (Home::linux(), image(&[("file", 3)]));
    let api = home.api();
    let template = api.template(root.path().to_str().unwrap(), &shape()).unwrap();
    let pin = api.pin_snapshot(&template, &"preloading".parse().unwrap()).unwrap();
    let nothing = Exec { argv: vec!["true".into()], ..Default::default() };
    let run = api.run(&pin, Default::default(), nothing, false).unwrap();
    let throwaway = run.vm.name();
    home.sh(&format!("exec {throwaway}"), "echo changed >/file");
    home.ok(&format!("snapshot save {throwaway} {}", unique("checkpoint")));

    let vm = api.clone_snapshot(&pin, Clones::Count(1), Default::default()).unwrap().remove(0).name;
    let episode = |vm: &Name| {
        let restored = api.restore(vm, &pin, Default::default()).unwrap();
        let (sum, mib) = read_in(&format!("exec {vm}"), "/file");
        (sum, (restored.restore.unwrap().rewound, mib))
    };
    let (sums, episodes): (Vec<_>, Vec<_>) =
        [&vm, &vm, &vm, &vm, throwaway].map(episode).into_iter().unzip();
    assert_eq!(episodes, [(true, 3), (true, 3), (false, 0), (true, 0), (true, 3)]);
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
    api.remove(&vm, true).unwrap();
    api.remove_snapshot(&pin).unwrap();
}
