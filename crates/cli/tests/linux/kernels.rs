//! Getting the guest kernel, and changing it under VMs and snapshots.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::common::{Home, refusal, stdout};

/// A home with an empty cache, on a machine whose apt knows only a stand-in for Ubuntu.
struct OnUbuntu {
    home: Home,
    /// The shared kernel's release, which the stand-ins are renamed from.
    original: String,
}

impl OnUbuntu {
    fn new() -> Self {
        let is_native = ramet_manager::has_hardware_virtualization();
        let home = if is_native { Home::native() } else { Home::emulated_apart() };
        stdout(home.command("kernel export").arg(home.path.join("bundle.tar.zst")));
        let kernels = home.json("kernel ls --json");
        let current = kernels.as_array().unwrap().iter().find(|kernel| kernel["current"] == true);
        let original = current.unwrap()["release"].as_str().unwrap().into();
        Self { home, original }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path.join(name)
    }

    fn shell(&self, script: &str, argument: &str) -> String {
        stdout(
            Command::new("sh").args(["-ec", script, "sh", argument]).current_dir(&self.home.path),
        )
    }

    /// Adds the shared kernel to the repository, with a release like Ubuntu's, which it returns.
    fn publish(&self, abi: u32) -> String {
        let width = self.original.len() - "6.8.0--generic".len();
        let release = format!("6.8.0-{abi:0width$}-generic");
        self.shell("mkdir -p bundle; tar xf bundle.tar.zst -C bundle", "");
        let rename = format!(
            r"perl -pi -e 's/\Q{}\E/{release}/g' bundle/vmlinux bundle/*/*.ko",
            self.original
        );
        self.shell(&rename, "");
        // A module whose signature is wrong does not load, and one that has none does.
        self.shell("perl -pi -e 's/~Module signature appended~/~Module signature replaced~/' bundle/*/*.ko", "");
        self.shell(include_str!("scripts/ubuntu_repository.sh"), &release);
        release
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.home.command(line);
        command.env("RAMET_CACHE", self.path("own-cache")).env("APT_CONFIG", self.path("apt.conf"));
        command
    }

    fn ok(&self, line: &str) -> String {
        stdout(&mut self.command(line))
    }
}

#[test]
fn ubuntus_kernel_comes_from_apt_and_an_update_leaves_snapshots_and_vms_working() {
    let ubuntu = OnUbuntu::new();
    let old = ubuntu.publish(9);
    ubuntu.ok("boot vm builtin --memory 128M");
    ubuntu.ok("exec vm -- touch /kept");
    ubuntu.ok("snapshot save vm saved");
    assert_eq!(ubuntu.ok("kernel update"), old);

    let new = ubuntu.publish(10);
    assert_eq!(ubuntu.ok("kernel update"), new);
    assert_eq!(ubuntu.ok("kernel ls").lines().count(), 3);
    ubuntu.ok("gc");
    assert_eq!(ubuntu.ok("run saved -- uname -r"), old);
    assert_eq!(ubuntu.ok("exec vm -- uname -r"), old);
    ubuntu.ok("stop vm");
    ubuntu.ok("start vm");
    assert_eq!(ubuntu.ok("exec vm -- uname -r"), new);
    ubuntu.ok("exec vm -- test -e /kept");
    assert_eq!(ubuntu.ok(&format!("kernel use {old}")), old);
}

#[test]
fn a_kernel_is_imported_from_a_bundle_or_from_packages_and_bad_files_change_nothing() {
    let ubuntu = OnUbuntu::new();
    let release = ubuntu.publish(1);
    // With no PATH there is no apt, no dpkg and no BusyBox.
    let import = |files: &[&str]| {
        let mut command = ubuntu.command("kernel import");
        command.env("PATH", "/nowhere").args(files.iter().map(|file| ubuntu.path(file)));
        command
    };
    let [image, modules] =
        ["image", "modules"].map(|part| format!("repository/linux-{part}-{release}.deb"));
    refusal(ubuntu.command("kernel update").env("PATH", "/nowhere"), "ramet kernel import FILE");
    assert_eq!(stdout(&mut import(&[&image, &modules, "repository/busybox-static.deb"])), release);
    stdout(ubuntu.command("kernel export").arg(ubuntu.path("exported")));
    let notices = ubuntu.shell("tar xOf exported --wildcards 'notices/*'", "");
    assert!(
        notices.contains("Source: linux-signed")
            && notices.contains("The licence of busybox-static")
    );

    assert_eq!(stdout(&mut import(&["bundle.tar.zst"])), ubuntu.original);
    for (whole, cut) in [("bundle.tar.zst", "cut.zst"), (&modules, "cut.deb")] {
        let bytes = fs::read(ubuntu.path(whole)).unwrap();
        fs::write(ubuntu.path(cut), &bytes[..bytes.len() / 2]).unwrap();
    }
    for (files, cause) in [
        (&[image.as_str()][..], "linux-modules package"),
        (&[&modules], "linux-image package"),
        (&["cut.zst"], "cannot read the kernel bundle"),
        (&[&image, "cut.deb"], "cannot read the package"),
        (&["apt.conf"], "not a kernel bundle"),
        (&["missing"], "No such file"),
    ] {
        refusal(&mut import(files), cause);
    }
    refusal(&mut ubuntu.command("kernel use 5.0"), "no kernel named 5.0");
    let list = ubuntu.ok("kernel ls");
    assert!(
        list.lines().any(|line| line.starts_with(&ubuntu.original) && line.ends_with("yes")),
        "{list}"
    );
}
