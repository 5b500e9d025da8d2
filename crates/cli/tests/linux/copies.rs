//! `cp`, `run --copy` and `run --copy-out`.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use ramet_manager::ErrorKind;

use crate::common::{Home, eventually, refusal, scaled, stdout};
use crate::registry::shell;
use crate::{warm, warm_clone};

#[test]
fn a_tree_comes_back_from_a_guest_with_its_modes_and_links() {
    let (vm, work) = (warm_clone(), tempfile::tempdir().unwrap());
    let (bytes, files) = scaled(("2M", 20), ("1G", 10_000));
    let make = format!(
        "mkdir -p tree/sub; cd tree; head -c {bytes} /dev/urandom > 'a b'; chmod 751 'a b'; ln 'a b' twin
         ln -s /etc/passwd link; cd sub; seq {files} | xargs touch; chmod 500 ."
    );
    shell(work.path(), &make);
    let ramet = |line: String| stdout(vm.home.command(&line).current_dir(&work));
    ramet(format!("cp tree {vm}:/app"));
    assert_eq!(vm.sh("stat -c '%a %h %U' '/app/a b'"), "751 2 root");
    ramet(format!("cp {vm}:/app back"));
    let describe = |tree| {
        shell(work.path(), &format!("cd {tree}; find . -printf '%p %m %n %l\n' | sort; cksum twin"))
    };
    assert_eq!(describe("back"), describe("tree"));

    shell(work.path(), "tar -cf links.tar tree/link; chmod -R u+w .");
    let archive = std::fs::File::open(work.path().join("links.tar")).unwrap();
    stdout(vm.home.command(&format!("cp - {vm}:/new")).stdin(archive));
    assert_eq!(vm.sh("readlink /new/tree/link"), "/etc/passwd");
    refusal(vm.home.command(&format!("cp {vm}:/nonesuch here")).current_dir(&work), "No such file");
    assert!(!work.path().join("here").exists());
    vm.home.refuses("cp a b", "VM:PATH");
}

#[test]
fn a_link_from_a_guest_does_not_lead_a_later_copy_out_of_its_destination() {
    let (vm, work) = (warm_clone(), tempfile::tempdir().unwrap());
    shell(work.path(), "mkdir outside");
    let copy = || {
        let mut command = vm.home.command(&format!("cp {vm}:/out/. results"));
        command.current_dir(&work);
        command
    };
    vm.sh("mkdir /out; ln -s ../outside /out/sub");
    stdout(&mut copy());
    vm.sh("rm /out/sub; mkdir /out/sub; touch /out/sub/planted");
    refusal(&mut copy(), "another type");
    assert_eq!(shell(work.path(), "ls outside"), "");
}

#[test]
fn run_copies_in_before_its_command_and_out_even_if_that_fails() {
    let work = tempfile::tempdir().unwrap();
    shell(work.path(), "echo question > in");
    let mut run = Home::linux().command(&format!(
        "run --copy in:/q --copy-out /nonesuch:n --copy-out /a:out {} -- sh -c",
        warm()
    ));
    let output = run.arg("cat /q /state - > /a; exit 3").current_dir(&work).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&output.stderr).contains("/nonesuch"));
    assert_eq!(shell(work.path(), "cat out"), "question\nwarm");
}

#[test]
fn an_interrupted_copy_leaves_the_old_file_in_either_direction() {
    let (vm, work) = (warm_clone(), tempfile::tempdir().unwrap());
    vm.sh("mkdir /in; echo old > /in/f; truncate -s 150M /big");
    shell(work.path(), "head -c 2M /dev/zero > f; tar -cf f.tar f; mkdir out; echo old > out/f");

    let mut into = vm.home.command(&format!("cp - {vm}:/in"));
    let mut into = into.stdin(Stdio::piped()).spawn().unwrap();
    let archive = std::fs::read(work.path().join("f.tar")).unwrap();
    into.stdin.as_mut().unwrap().write_all(&archive[..1 << 20]).unwrap();
    let is_writing = || vm.sh("ls -l /proc/[0-9]*/fd 2>/dev/null; true").contains(" /in/");
    eventually("the guest is writing", is_writing);
    into.kill().and_then(|()| into.wait()).unwrap();
    eventually("the guest has stopped writing", || !is_writing());
    assert_eq!(vm.sh("ls -A /in; head -c 9 /in/f"), "f\nold");

    let mut out =
        vm.home.command(&format!("cp {vm}:/big out/f")).current_dir(&work).spawn().unwrap();
    let open_files = format!("ls -l /proc/{}/fd; true", out.id());
    eventually("the host is writing", || shell(work.path(), &open_files).contains("/out/"));
    out.kill().unwrap();
    assert!(!out.wait().unwrap().success());
    assert_eq!(shell(work.path(), "ls -A out; head -c 9 out/f"), "f\nold");
}

#[test]
fn the_kernels_files_and_mount_points_are_copied_by_their_content() {
    let (vm, work) = (warm_clone(), tempfile::tempdir().unwrap());
    let ramet = |line: String| stdout(vm.home.command(&line).current_dir(&work));
    for path in ["/proc/version", "/sys/devices/system/cpu/online"] {
        ramet(format!("cp {vm}:{path} f"));
        assert_eq!(shell(work.path(), "cat f"), vm.sh(&format!("cat {path}")));
    }
    shell(work.path(), "echo 17 > value");
    for path in ["/proc/sys/vm/swappiness", "/etc/hosts", "/dev/null"] {
        ramet(format!("cp value {vm}:{path}"));
    }
    assert_eq!(vm.sh("[ -c /dev/null ] && cat /proc/sys/vm/swappiness /etc/hosts"), "17\n17");
}

#[test]
fn a_command_whose_reader_has_gone_says_nothing() {
    let vm = warm_clone();
    vm.sh("echo logged > /dev/console");
    let export = format!("snapshot export {} -", warm());
    for line in [format!("logs {vm}"), format!("cp {vm}:/bin -"), export, "ls".into()] {
        let (reader, writer) = std::io::pipe().unwrap();
        // Another test's child may hold the reader between its fork and its exec.
        drop(reader);
        eventually("the pipe is broken", || (&writer).write(b".").is_err());
        let output = vm.home.command(&line).stdout(writer).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), &*said), (Some(141), ""), "{line}");
    }
}

#[test]
fn every_copy_tells_a_missing_vm_from_a_failure() {
    let api = Home::linux().api();
    let vm = "nonesuch".parse().unwrap();
    let path = Path::new(crate::EXAMPLES);
    for outcome in [
        api.copy_in(path, &vm, path),
        api.copy_tar_in(&mut std::io::empty(), &vm, path),
        api.copy_out(&vm, path, path),
        api.copy_tar_out(&vm, path, &mut std::io::sink()),
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NotFound);
    }
}
