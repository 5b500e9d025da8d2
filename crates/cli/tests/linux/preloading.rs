//! Templates take in the parts of an image that their clones read.
//!
//! The tests share one image. Each asks for another size of memory, and so has its own template.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::LazyLock;

use ramet_manager::{Clones, Exec, Name, Shape};

use crate::common::{Home, scratch, stdout, unique};

/// The image's files, with their sizes in MiB.
const FILES: [(&str, usize); 4] =
    [("deep/in/a/folder/first", 3), ("bin/second", 3), ("other/third", 3), ("large", 29)];
/// Reads the files that are its arguments, and prints their sum and how many MiB that took from
/// the disk.
const READ: &str = "sectors() { awk '{ print $3 }' /sys/block/vda/stat; }; before=$(sectors)
    echo $(cat \"$@\" | md5sum | cut -c 1-32) $((($(sectors) - before) / 2048))";

/// A folder with BusyBox, a hook that counts its runs, and [`FILES`].
static IMAGE: LazyLock<String> = LazyLock::new(|| {
    let root = scratch().join("preloaded-image");
    _ = fs::remove_dir_all(&root);
    let write = |name: &str, bytes: &[u8]| {
        let path = root.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    };
    let mut random = fastrand::Rng::with_seed(1);
    for (name, mib) in FILES {
        let mut bytes = vec![0; mib << 20];
        random.fill(&mut bytes);
        write(name, &bytes);
    }
    write("etc/ramet/post-clone.d/count", b"#!/bin/sh\necho ran >>/hook-runs\n");
    let donor = crate::warm_clone();
    Home::linux().ok(&format!("cp {donor}:/bin/busybox {}/bin/busybox", root.display()));
    for applet in ["sh", "cat", "md5sum", "awk", "cut", "true", "wc", "dd"] {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    root.display().to_string()
});

fn template(mib: u64) -> Name {
    let shape = Shape { memory: Some(mib << 20), ..Default::default() };
    Home::linux().api().template(&IMAGE, &shape).unwrap()
}

fn clone_of(snapshot: &Name) -> Name {
    let clones = Home::linux().api().clone_snapshot(snapshot, Clones::Count(1), Default::default());
    clones.unwrap().remove(0).name
}

/// The sum of the files, and the MiB that the guest had to read for them. `line` is a `run` or an
/// `exec`.
fn read(line: &str, files: &str) -> (String, u32) {
    let mut command = Home::linux().command(&format!("{line} -- sh -c"));
    let said = stdout(command.args([READ, "sh"]).args(files.split(' ')));
    let (sum, mib) = said.split_once(' ').unwrap();
    (sum.into(), mib.parse().unwrap())
}

/// A `run` returns before its VMM has ended. Removing a clone waits for that, and so for its list.
fn teach(mib: u64, script: &str) -> String {
    let vm = clone_of(&template(mib));
    let said = Home::linux().sh(&format!("exec {vm}"), script);
    Home::linux().ok(&format!("rm -f {vm}"));
    said
}

#[test]
fn later_clones_find_what_earlier_ones_read_and_nothing_that_they_wrote() {
    let wanted = "/deep/in/a/folder/first /bin/second";
    let overwrite = "dd if=/dev/zero of=/bin/second bs=1M count=1 conv=notrunc,fsync 2>/dev/null";
    let sum = teach(144, &format!("cat {wanted} | md5sum | cut -c 1-32; {overwrite}"));

    let run = format!("run {} --memory 144M", *IMAGE);
    assert_eq!(read(&run, wanted), (sum, 0));
    assert_eq!(Home::linux().sh(&run, "wc -l </hook-runs"), "1");
    assert_eq!(read(&run, "/other/third").1, 3);
}

/// With 128 MiB, there is room for 32.
#[test]
fn a_template_preloads_what_was_read_first_until_it_has_no_room() {
    teach(128, "cat /bin/second /large /other/third >/dev/null");
    let run = format!("run {} --memory 128M", *IMAGE);
    assert_eq!(["/bin/second", "/other/third"].map(|file| read(&run, file).1), [0, 3]);
}

#[test]
fn a_users_own_snapshot_preloads_nothing() {
    let home = Home::linux();
    let own = home.start_one(&format!("boot own {} --memory 128M", *IMAGE)).save();
    let before = home.json(&format!("snapshot inspect {own}"));
    home.start_one(&format!("clone {own}")).sh("cat /bin/second >/dev/null");
    assert_eq!(read(&format!("run {own}"), "/bin/second").1, 3);
    assert_eq!(home.json(&format!("snapshot inspect {own}")), before);
}

/// This is how a server holds its templates, and what a loop of episodes does.
#[test]
fn rewinds_teach_a_pinned_template_and_a_run_can_still_go_back_to_it() {
    let (home, api) = (Home::linux(), Home::linux().api());
    let pin = api.pin_snapshot(&template(136), &"preloading".parse().unwrap()).unwrap();
    let nothing = Exec { argv: vec!["true".into()], ..Default::default() };
    let run = api.run(&pin, Default::default(), nothing, false).unwrap();
    let throwaway = run.vm.name();
    home.sh(&format!("exec {throwaway}"), "echo changed >/bin/second");
    home.ok(&format!("snapshot save {throwaway} {}", unique("checkpoint")));

    let vm = clone_of(&pin);
    let episode = |vm: &Name| {
        let restored = api.restore(vm, &pin, Default::default()).unwrap();
        let (sum, mib) = read(&format!("exec {vm}"), "/bin/second");
        (sum, (restored.restore.unwrap().rewound, mib))
    };
    let (sums, episodes): (Vec<_>, Vec<_>) =
        [&vm, &vm, &vm, &vm, throwaway].map(episode).into_iter().unzip();
    assert_eq!(episodes, [(true, 3), (true, 3), (false, 0), (true, 0), (true, 3)]);
    assert!(sums.iter().all(|sum| *sum == sums[0]), "{sums:?}");
    api.remove(&vm, true).unwrap();
    api.remove_snapshot(&pin).unwrap();
}
