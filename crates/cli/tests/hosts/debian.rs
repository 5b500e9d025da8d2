//! Debian 13 in QEMU, with systemd, Docker, working KVM and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ramet_emulator::{Machine, Spec};
use tempfile::TempDir;

use crate::common::{scratch, stdout};

/// It only ends a hang.
const TIMEOUT: Duration = Duration::from_secs(1800);
/// Either means that the machine will print no more.
const LAST_LINES: [&str; 2] = ["reboot: Power down", "Kernel panic"];

/// The host's kernel: Debian 12's, or Debian 13's.
pub enum Linux {
    V6_1,
    V6_12,
}

/// One machine, whose disk lasts from one boot to the next.
pub struct Debian(TempDir);

impl Debian {
    pub fn new() -> Self {
        static ORIGINAL: LazyLock<PathBuf> =
            LazyLock::new(|| built_once("debian-13", include_str!("scripts/build_debian.sh")));
        let folder = tempfile::tempdir_in(scratch()).unwrap();
        shell(folder.path(), r#"cp --sparse=always "$0"/* ."#, &ORIGINAL);
        Self(folder)
    }

    /// Boots it with these kernel options, and runs `script` as root, beside the release packages.
    pub fn run(&self, linux: Linux, options: &str, script: &str) {
        let path = |name: &str| self.0.path().join(name);
        fs::write(path("test.sh"), [include_str!("scripts/prelude.sh"), script].concat()).unwrap();
        let pack = r#"(cd "$0" && tar c ramet_*.deb ramet-*.tar ramet-*.tar.gz) >input.tar; tar rf input.tar test.sh"#;
        shell(self.0.path(), pack, &scratch().with_file_name("release"));

        let series = match linux {
            Linux::V6_1 => "6.1",
            Linux::V6_12 => "6.12",
        };
        let spec = Spec {
            kernel: path(&format!("vmlinuz-{series}")),
            initramfs: path(&format!("initrd-{series}")),
            // See the manual on the emulated host for `cx16` and `norandmaps`.
            options: format!(
                "root=LABEL=root rw norandmaps mitigations=off clearcpuid=cx16 {options}"
            ),
            disk: path("disk"),
            console: path("console"),
            cpus: 1,
            memory: 4 << 30,
        };
        _ = fs::remove_file(&spec.console);
        let input = format!("if=none,id=input,format=raw,file={}", path("input.tar").display());
        let extra = ["-drive", &input, "-device", "virtio-blk-pci,drive=input,serial=input"];
        let _machine = Machine::start_with(&spec, &extra).unwrap();

        let deadline = Instant::now() + TIMEOUT;
        let mut console = String::new();
        while !LAST_LINES.iter().any(|line| console.contains(line)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_secs(1));
            console = String::from_utf8_lossy(&fs::read(&spec.console).unwrap_or_default()).into();
        }
        println!("{console}");
        assert!(console.contains("the script ended with 0"));
    }
}

/// The folder that `script` fills. It is kept until the script changes.
pub fn built_once(name: &str, script: &str) -> PathBuf {
    let folder = scratch().join(format!("{name}-{:08x}", crc32fast::hash(script.as_bytes())));
    if !folder.exists() {
        let draft = tempfile::tempdir_in(scratch()).unwrap();
        shell(draft.path(), script, &folder);
        fs::rename(draft.keep(), &folder).unwrap();
    }
    folder
}

/// `argument` is the script's `$0`.
fn shell(folder: &Path, script: &str, argument: &Path) {
    stdout(Command::new("sh").args(["-ec", script]).arg(argument).current_dir(folder));
}
