//! The emulated host's life, with this program standing in for `ramet`.

mod common;

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use libtest_mimic::{Arguments, Trial};
use ramet_emulator::{Config, Emulator, Error};
use ramet_protocol::service::{Event, Exit, Service};
use ramet_protocol::wire;

fn main() -> ExitCode {
    match env::args().nth(1).as_deref() {
        Some("__emulator") => return ramet_emulator::supervise(),
        Some("__busy") => return u8::from(!Path::new("/run/busy").exists()).into(),
        Some("__stop-all") => return ExitCode::SUCCESS,
        Some("__service") => {
            let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
            io::copy(&mut &socket, &mut &socket).unwrap();
            return ExitCode::SUCCESS;
        }
        _ => {}
    }
    macro_rules! trials {
        ($($test:ident),*) => {
            vec![$(Trial::test(stringify!($test), || Ok($test()))),*]
        };
    }
    let trials = trials![
        concurrent_callers_share_one_host_that_has_what_ramet_needs,
        a_new_build_replaces_the_host_only_when_it_is_not_busy,
        an_idle_host_with_two_cpus_ends_itself,
        a_supervisor_refuses_a_launcher_of_another_version,
        a_caller_refuses_a_supervisor_of_another_version,
        a_host_that_cannot_start_says_why
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

struct Host {
    emulator: Emulator,
    folder: tempfile::TempDir,
}

impl Host {
    fn new(adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let binary = folder.path().join("ramet");
        fs::copy(env::current_exe().unwrap(), &binary).unwrap();
        let home = folder.path().join("longer than a socket's address, ".repeat(4));
        let mut config =
            Config { memory: 512 << 20, ..Config::new(home, common::assets(), binary) };
        adjust(&mut config);
        Self { emulator: Emulator::new(config), folder }
    }

    fn sh(&self, script: &str) -> String {
        let stream = self.emulator.connect(&Service::Exec(common::sh(script).into())).unwrap();
        let mut output = String::new();
        loop {
            match wire::receive(&stream).unwrap() {
                Event::Stdout(text) | Event::Stderr(text) => {
                    output += str::from_utf8(&text).unwrap()
                }
                Event::Ended(Exit::Code(0)) => return output,
                Event::Ended(exit) => panic!("{script}: {exit:?}: {output}"),
                Event::Started { .. } => {}
            }
        }
    }

    fn inetd(&self, argv: &[&str]) -> Result<UnixStream, Error> {
        self.emulator.connect(&Service::Inetd { argv: argv.iter().map(|&a| a.into()).collect() })
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = self.emulator.stop();
    }
}

fn concurrent_callers_share_one_host_that_has_what_ramet_needs() {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
    let host = Host::new(|config| config.extra_files.push((manifest, "/extra/file".into())));
    assert_eq!(host.emulator.status().unwrap(), None);
    let ids = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| host.sh("cat /etc/machine-id"))).map(|t| t.join().unwrap())
    });
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(host.sh("cat /sys/fs/cgroup/cgroup.subtree_control"), "cpuset cpu memory pids\n");
    host.sh("true <> /dev/kvm && grep -q emulator /extra/file && grep -q /store /proc/mounts");

    host.sh("date -s 2001-01-01; until [ $(date +%Y) != 2001 ]; do sleep 0.1; done");
    let inside: u64 = host.sh("date +%s").trim().parse().unwrap();
    assert!(SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(inside) < 60);

    let echo = host.inetd(&["/bin/ramet", "__service"]).unwrap();
    let (message, mut back) = (b"0123456".repeat(500_000), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| (&echo).write_all(&message).and(echo.shutdown(Shutdown::Write)).unwrap());
        (&echo).read_to_end(&mut back).unwrap();
    });
    assert!(back == message, "{} bytes came back", back.len());
    assert!(matches!(host.inetd(&["/bin/absent"]), Err(Error::Refused(_))));

    let script =
        "setsid sh -c 'echo $$ > /run/vm; exec sleep 999' & echo $$ > /run/call; sleep 999";
    let call = host.inetd(&["sh", "-c", script]).unwrap();
    host.sh("until [ -s /run/vm -a -s /run/call ]; do sleep 0.1; done");
    drop(call);
    host.sh("while kill -0 $(cat /run/call); do sleep 0.1; done; kill -0 $(cat /run/vm)");

    assert!(host.emulator.stop().unwrap());
    assert_eq!(host.emulator.status().unwrap(), None);
    assert!(!host.emulator.stop().unwrap());
}

fn a_new_build_replaces_the_host_only_when_it_is_not_busy() {
    let host = Host::new(|_| {});
    host.sh("echo kept > /store/file; touch /run/busy /run/old");
    let binary = fs::File::open(host.folder.path().join("ramet")).unwrap();
    let built = binary.metadata().unwrap().modified().unwrap();
    binary.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert!(host.inetd(&["true"]).unwrap_err().to_string().contains("ramet host stop"));
    binary.set_modified(built).unwrap();
    host.sh("rm /run/busy");
    binary.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(host.sh("[ ! -e /run/old ] && cat /store/file"), "kept\n");
}

fn an_idle_host_with_two_cpus_ends_itself() {
    let host = Host::new(|config| {
        config.cpus = 2;
        config.idle_timeout = Duration::ZERO;
    });
    assert_eq!(host.sh("nproc"), "2\n");
    let ended = (0..600).any(|_| {
        thread::sleep(Duration::from_millis(200));
        host.emulator.status().unwrap().is_none()
    });
    assert!(ended);
}

fn a_supervisor_refuses_a_launcher_of_another_version() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
    let mut supervisor = Command::new(env::current_exe().unwrap());
    let output = supervisor.args(["__emulator", "99"]).stdin(OwnedFd::from(listener)).output();
    let said = String::from_utf8(output.unwrap().stderr).unwrap();
    assert!(said.contains("speaks version 99"), "{said}");
}

fn a_caller_refuses_a_supervisor_of_another_version() {
    // The first release's answer to a caller that it admits, and a later one's.
    for (answer, version) in [(&[1, 0, 0, 0, 0][..], 1), (&[2, 0, 0, 0, 3, 99], 99)] {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let config =
            Config::new(folder.path().into(), common::assets(), env::current_exe().unwrap());
        let caller = thread::spawn(|| Emulator::new(config).connect(&Service::Tcp { port: 1 }));
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(answer).unwrap();
        let error = caller.join().unwrap().unwrap_err().to_string();
        assert!(error.contains(&format!("speaks version {version};")), "{error}");
    }
}

fn a_host_that_cannot_start_says_why() {
    let host = Host::new(|config| config.cpus = 100_000);
    let error = host.inetd(&["true"]).unwrap_err().to_string();
    assert!(error.contains("did not start") && error.contains("100000"), "{error}");
}
