//! `run` and `exec`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use rustix::process::Signal;

use crate::common::{Home, eventually, scaled, signal};
use crate::{warm, warm_clone};

#[test]
fn concurrent_first_runs_of_an_image_return_its_output_and_exit_code() {
    let runs = [3, 4].map(|code| {
        let mut run = Home::linux().command("run builtin -- sh -c");
        run.arg(format!("echo hi; echo there >&2; exit {code}"));
        (code, run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    });
    for (code, run) in runs {
        let output = run.wait_with_output().unwrap();
        let (stdout, stderr) =
            (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
        assert_eq!((output.status.code(), &*stdout, &*stderr), (Some(code), "hi\n", "there\n"));
    }
}

#[test]
fn exit_codes_follow_docker() {
    let vm = warm_clone();
    for (flags, argv, code) in [
        ("", &["nonesuch"][..], 127),
        ("", &["/state"], 126),
        ("-u nonesuch", &["true"], 125),
        ("--timeout 0.2", &["sleep", "600"], 124),
        ("", &["sh", "-c", "kill -9 $$"], 137),
    ] {
        let output = vm.home.command(&format!("exec {flags} {vm} --")).args(argv).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{flags} {argv:?}");
    }
}

#[test]
fn a_command_gets_its_arguments_environment_folder_and_user_as_typed() {
    let mut run = Home::linux().command(&format!("run -w /tmp -u nobody -e PASSED {}", warm()));
    run.env("PASSED", "on").env("KEPT", "back").args(["-e", "A=b=c $d", "--", "sh", "-c"]);
    run.args([r#"echo "$1|$A|$PASSED|$KEPT|$PWD|$(id -un)|$(cat /state)""#, "sh", "it's; $x"]);
    assert_eq!(crate::common::stdout(&mut run), "it's; $x|b=c $d|on||/tmp|nobody|warm");
}

#[test]
fn input_and_output_stream_unchanged_through_a_snapshot() {
    let vm = warm_clone();
    let mut random = fastrand::Rng::with_seed(5);
    let input: Vec<u8> = (0..scaled(2 << 20, 64 << 20)).map(|_| random.u8(..)).collect();
    let mut cat = vm.home.command(&format!("exec -i {vm} -- cat"));
    let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdin, mut stdout) = (cat.stdin.take().unwrap(), cat.stdout.take().unwrap());
    let mut output = vec![0; 1000];
    let snapshot = std::thread::scope(|scope| {
        let input = &input;
        scope.spawn(move || stdin.write_all(input).unwrap());
        stdout.read_exact(&mut output).unwrap();
        let snapshot = scope.spawn(|| vm.save());
        stdout.read_to_end(&mut output).unwrap();
        snapshot.join().unwrap()
    });
    assert!(cat.wait().unwrap().success() && output == input);
    // In the clone, the command that was attached is gone.
    assert_eq!(
        vm.home.sh(
            &format!("run {snapshot}"),
            "while pidof cat >/dev/null; do sleep 0.1; done; echo gone"
        ),
        "gone"
    );
}

#[test]
fn a_slow_reader_slows_its_own_command_and_its_death_ends_it() {
    let vm = warm_clone();
    let mut flood =
        vm.home.command(&format!("exec {vm} -- yes")).stdout(Stdio::piped()).spawn().unwrap();
    let written = || {
        vm.sh("grep wchar /proc/$(pidof yes)/io 2>/dev/null | cut -d' ' -f2")
            .parse::<u64>()
            .unwrap_or(0)
    };
    let mut last = 0;
    eventually("the writer stalls", || {
        last > 0 && last == written() || {
            last = written();
            false
        }
    });
    assert!(last < 8 << 20, "{last} bytes are buffered");
    flood.kill().unwrap();
    flood.wait().unwrap();
    eventually("the command is killed", || written() == 0);
}

#[test]
fn a_run_that_is_interrupted_or_killed_takes_its_vm_with_it() {
    let home = Home::linux();
    for (how, code) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut run = home.command(&format!("run {} -- sh -c", warm()));
        let mut run = run.arg("hostname; sleep 600").stdout(Stdio::piped()).spawn().unwrap();
        let name = BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(home.names("ls").contains(&name));
        signal(&run, how);
        assert_eq!(run.wait().unwrap().code(), code);
        eventually("the VM is gone", || !home.names("ls").contains(&name));
    }
}

#[test]
fn a_guest_that_was_shut_down_boots_again_with_what_it_wrote() {
    let vm = warm_clone();
    let step = |line: String, script: &[&str]| {
        let output = vm.home.command(&line).args(script).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let console = || vm.home.ok(&format!("logs {vm}"));
        assert!(output.status.success() && said.is_empty(), "{line}: {said}\n{}", console());
    };
    for round in 0..scaled(2, 20) {
        step(format!("exec {vm} -- sh -c"), &[&format!("echo {round} > /round")]);
        step(format!("stop {vm}"), &[]);
        step(format!("start {vm}"), &[]);
        step(format!("exec {vm} -- grep -x {round} /round"), &[]);
    }
}
