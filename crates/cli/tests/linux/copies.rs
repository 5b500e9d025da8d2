//! `cp`, `run --copy` and `run --copy-out`.

use crate::common::{Home, refusal, scaled, stdout};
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
