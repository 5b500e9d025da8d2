//! The home folder when its files are damaged, copied, or mixed with other people's.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::{Home, Vm, eventually, stdout};
use crate::cpu_limits::{ceiling, cgroup_of};
use crate::damage::{flip, unprotect};
use crate::{FILLED, filled};

const PAGES: std::ops::Range<u64> = 0..8;
/// Each has [`PAGES`] filled with its seed. The `child` shares a layer with its `parent`.
const SNAPSHOTS: [(&str, u64); 3] = [("child", 2), ("other", 3), ("parent", 1)];
const VMS: [&str; 2] = ["idle", "sleeper"];
const SLEEPERS_SEED: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    FlipNearStart,
    FlipNearEnd,
    CutInHalf,
    Empty,
    Delete,
}

impl Damage {
    const ALL: [Self; 5] =
        [Self::FlipNearStart, Self::FlipNearEnd, Self::CutInHalf, Self::Empty, Self::Delete];

    fn apply(self, path: &Path) {
        let length = path.metadata().unwrap().len();
        let near = (length / 2).min(40).cast_signed();
        match self {
            Self::Delete => std::fs::remove_file(path).unwrap(),
            _ if length == 0 => {}
            Self::FlipNearStart => flip(path, near),
            Self::FlipNearEnd => flip(path, -near),
            Self::CutInHalf => unprotect(path).set_len(length / 2).unwrap(),
            Self::Empty => unprotect(path).set_len(0).unwrap(),
        }
    }
}

/// A home with [`SNAPSHOTS`], a stopped VM and a hibernated one.
fn small_home() -> Home {
    let home = Home::native();
    for lineage in [&[SNAPSHOTS[2], SNAPSHOTS[0]][..], &[SNAPSHOTS[1]]] {
        let (vm, mut console) = home.boot_probe("--memory 64M");
        for (name, seed) in lineage {
            console.fill(PAGES, *seed).unwrap();
            home.ok(&format!("snapshot save {vm} {name}"));
        }
    }
    home.ok("clone other --name idle");
    home.ok("stop idle");
    home.ok("clone parent --name sleeper");
    home.attach("console sleeper").fill(PAGES, SLEEPERS_SEED).unwrap();
    home.ok("hibernate sleeper");
    home
}

fn copy_of(home: &Home) -> Home {
    let copy = Home::native();
    stdout(Command::new("cp").arg("-a").arg(home.path.join(".")).arg(&copy.path));
    copy
}

/// The regular files under `folder`, relative to the home.
fn files_in(home: &Home, folder: &str) -> Vec<PathBuf> {
    let list = home.sh_on_host(&format!("find {folder} -type f | sort"));
    list.lines().map(PathBuf::from).collect()
}

/// Whether the command worked. Otherwise it must be a refusal, which only damage may excuse.
#[track_caller]
fn works(home: &Home, line: &str, is_damaged: bool, case: &str) -> bool {
    let output = home.command(line).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let is_excused = is_damaged && output.status.code() == Some(125);
    assert!(output.status.success() || is_excused, "{case}: {line}: {said}");
    output.status.success()
}

#[test]
fn damage_to_any_one_file_hides_nothing_and_harms_only_its_owners() {
    let original = small_home();
    let files = files_in(&original, ".");
    assert!(files.len() > 15, "{files:?}");
    for (file, damage) in files.iter().flat_map(|file| Damage::ALL.map(|damage| (file, damage))) {
        let case = format!("{damage:?} of {}", file.display());
        let home = copy_of(&original);
        let inode = |file: &PathBuf| home.path.join(file).metadata().unwrap().ino();
        let is_hit = |other: &PathBuf| {
            if damage == Damage::Delete { other == file } else { inode(other) == inode(file) }
        };
        let owns = |folder: &str| files.iter().any(|it| it.starts_with(folder) && is_hit(it));
        let snapshots =
            SNAPSHOTS.map(|(name, seed)| (name, seed, owns(&format!("./snapshots/{name}"))));
        let idle_is_damaged = owns("./vms/idle") || owns("./blobs");
        let sleeper_is_damaged = owns("./vms/sleeper");
        damage.apply(&home.path.join(file));

        home.ok("gc");
        assert_eq!(home.names("ls"), VMS, "{case}");
        assert_eq!(home.names("snapshot ls"), SNAPSHOTS.map(|(name, _)| name), "{case}");
        let wrong_pages = |vm: &str, seed| home.attach(&format!("console {vm}")).check(PAGES, seed);
        for (name, seed, is_damaged) in snapshots {
            if works(&home, &format!("clone {name} --name clone"), is_damaged, &case) {
                assert_eq!(wrong_pages("clone", seed).unwrap(), 0, "{case}: {name}");
                home.ok("rm -f clone");
            }
        }
        if works(&home, "resume sleeper", sleeper_is_damaged, &case) {
            assert_eq!(wrong_pages("sleeper", SLEEPERS_SEED).unwrap(), 0, "{case}");
        }
        if works(&home, "start idle", idle_is_damaged, &case) {
            home.attach("console idle");
        }

        works(&home, "rm -f idle sleeper", false, &case);
        works(&home, "snapshot rm child other parent", false, &case);
        assert!(home.names("ls").is_empty() && home.names("snapshot ls").is_empty(), "{case}");
    }
}

#[test]
fn damage_to_a_file_of_a_running_vm_neither_removes_it_nor_ends_it() {
    let home = Home::native();
    let snapshot = filled(&home, "");
    let bystander = home.start_one(&format!("clone {snapshot} --name bystander"));
    let clone = || home.start_one(&format!("clone {snapshot} --name vm"));
    let mut files = {
        let _vm = clone();
        files_in(&home, "vms/vm")
    };
    // Its layers are the snapshot's, and are mapped.
    files.retain(|file| file.extension().is_none_or(|extension| extension != "layer"));
    assert!(files.contains(&"vms/vm/record".into()), "{files:?}");

    for (file, damage) in files.iter().flat_map(|file| Damage::ALL.map(|damage| (file, damage))) {
        let case = format!("{damage:?} of {}", file.display());
        let vm = clone();
        let mut console = vm.console();
        damage.apply(&home.path.join(file));
        assert_eq!(home.names("ls"), ["bystander", "vm"], "{case}");
        home.ok("gc");
        assert_eq!(console.check(FILLED, 1).unwrap(), 0, "{case}");

        home.ok("rm -f vm");
        eventually(&format!("the VMM has ended after {case}"), || console.ping().is_err());
    }
    bystander.console();
}

#[test]
fn a_vm_with_a_damaged_record_is_kept_and_shown_as_damaged() {
    let home = Home::native();
    let (vm, _console) = home.boot_probe("--memory 64M");
    let record = home.path.join(format!("vms/{vm}/record"));
    flip(&record, 40);
    assert_eq!(vm.inspect()["state"], "running");
    assert!(home.ok("ls").contains("copies of its record is damaged"));

    flip(&record, -40);
    assert_eq!(vm.inspect()["state"], "damaged");
    assert!(home.ok("gc").contains("it is kept"));
    home.refuses(&format!("stop {vm}"), &format!("ramet rm -f {vm}"));
    assert!(record.exists());
}

#[test]
fn other_peoples_files_stay_and_stop_nothing() {
    let home = small_home();
    let strangers = [
        "vms/ubuntu/disk.qcow2",
        "vms/README",
        "vms/read me.txt",
        "vms/idle/notes",
        "snapshots/README",
        "snapshots/holiday/photo.jpg",
        "tmp/notes",
        "tmp/work/manifest",
        "blobs/mine",
        "images/mine.json",
    ]
    .map(|path| home.path.join(path));
    for path in &strangers {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = std::fs::File::create(path).unwrap();
        file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    }

    for line in
        ["ls", "gc", "snapshot ls", "image ls", "start idle", "stop idle", "resume sleeper", "gc"]
    {
        home.ok(line);
    }
    home.refuses("clone parent --name ubuntu", "already exists");
    let vms = home.names("ls");
    assert!(VMS.iter().all(|vm| vms.contains(&vm.to_string())), "{vms:?}");
    for path in &strangers {
        assert!(path.exists(), "{} is gone", path.display());
    }
}

#[test]
fn a_copy_of_a_home_touches_nothing_of_the_originals() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    let cgroup = cgroup_of(&vm);
    let copy = copy_of(&home);
    let twin = Vm { home: &copy, name: vm.name.clone() };

    assert_eq!(twin.inspect()["state"], "stopped");
    copy.ok("gc");
    copy.ok(&format!("start {twin}"));
    assert_ne!(cgroup_of(&twin), cgroup);
    copy.ok(&format!("rm -f {twin}"));
    console.ping().unwrap();
    assert!(ceiling(&cgroup).is_some());
}
