//! The agent as a real kernel's init, on a root disk that starts blank.

mod common;

use std::fs;
use std::io::{self, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use common::sh;
use ramet_emulator::{Machine, Spec};
use ramet_protocol::control::{Control, Defaults, Identity, Wake};
use ramet_protocol::service::{Event, Exec, Exit, Outcome, Program, Service, TerminalSize};
use ramet_protocol::{VERSION, wire};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::UnshareFlags;

const TIMEOUT: Duration = Duration::from_secs(120);

struct Guest {
    machine: Machine,
    spec: Spec,
    _folder: tempfile::TempDir,
}

fn wake(hostname: &str) -> Wake {
    Wake {
        entropy: [1; 32],
        clock: None,
        identity: Some(Identity {
            hostname: hostname.into(),
            machine_id: [2; 16],
            boot_id: [3; 16],
        }),
        defaults: None,
        added_memory: Vec::new(),
        network: false,
    }
}

impl Guest {
    fn boot(qemu: &[&str]) -> Self {
        Self::boot_in(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), qemu)
    }

    fn boot_in(folder: tempfile::TempDir, qemu: &[&str]) -> Self {
        let (assets, path) = (common::assets(), |name| folder.path().join(name));
        let spec = Spec {
            kernel: assets.kernel(),
            initramfs: path("initramfs"),
            options: "memhp_default_state=online".into(),
            disk: path("disk"),
            console: path("console"),
            cpus: 1,
            memory: 256 << 20,
        };
        fs::write(&spec.initramfs, assets.initramfs().unwrap()).unwrap();
        ramet_guest::format_disk(&spec.disk, 1 << 30).unwrap();
        let machine = Machine::start_with(&spec, qemu).unwrap();
        let mut guest = Self { machine, spec, _folder: folder };
        guest.wake(wake("first")).unwrap();
        guest.apply(&assets.builtin_layer().unwrap());
        guest
    }

    fn wake(&mut self, wake: Wake) -> Result<(), String> {
        match self.machine.channel.ask(Control::Wake(wake.into()), TIMEOUT).unwrap() {
            Control::Awake(outcome) => outcome.map(|version| assert_eq!(version, VERSION)),
            other => panic!("{other:?}"),
        }
    }

    fn freeze(&mut self) {
        assert_eq!(
            self.machine.channel.ask(Control::Freeze, TIMEOUT).unwrap(),
            Control::Frozen(Ok(()))
        );
    }

    /// Talks on a new stream from another thread, while this one keeps the channel moving.
    fn talk<T: Send>(&mut self, service: Service, talk: impl FnOnce(&UnixStream) -> T + Send) -> T {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.machine.channel.attach(theirs).unwrap();
        wire::send(&ours, &service).unwrap();
        self.with(&ours, talk)
    }

    fn with<T: Send>(&mut self, on: &UnixStream, talk: impl FnOnce(&UnixStream) -> T + Send) -> T {
        on.set_read_timeout(Some(TIMEOUT)).and(on.set_write_timeout(Some(TIMEOUT))).unwrap();
        std::thread::scope(|scope| {
            let talker = scope.spawn(|| talk(on));
            while !talker.is_finished() {
                self.machine.channel.turn(None, Instant::now() + Duration::from_millis(5)).unwrap();
            }
            talker.join().unwrap()
        })
    }

    fn start(&mut self, exec: Exec) -> (UnixStream, u32) {
        self.talk(Service::Exec(exec.into()), |stream| match wire::receive(stream).unwrap() {
            Event::Started { pid } => (stream.try_clone().unwrap(), pid),
            other => panic!("{other:?}"),
        })
    }

    fn feed(&mut self, exec: Exec, input: &[u8]) -> (String, Exit) {
        self.talk(Service::Exec(exec.into()), |mut stream| {
            std::thread::scope(|scope| {
                scope.spawn(move || stream.write_all(input).and(stream.shutdown(Shutdown::Write)));
                finish(stream)
            })
        })
    }

    fn run(&mut self, exec: Exec) -> (String, Exit) {
        let run = self.machine.channel.run(exec, TIMEOUT).unwrap();
        (String::from_utf8(run.output).unwrap(), run.exit.unwrap())
    }

    fn sh(&mut self, script: &str) -> String {
        let (output, exit) = self.run(sh(script));
        assert_eq!(exit, Exit::Code(0), "{script}: {output}");
        output
    }

    fn ask(&mut self, service: Service) -> Outcome {
        self.talk(service, |stream| wire::receive(stream).unwrap())
    }

    fn apply(&mut self, layer: &[u8]) {
        let tool = Exec { argv: vec!["apply-layer".into()], program: Program::Tool, ..sh("") };
        assert_eq!(self.feed(tool, layer), (String::new(), Exit::Code(0)));
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        println!("{}", fs::read_to_string(&self.spec.console).unwrap_or_default());
    }
}

fn finish(stream: &UnixStream) -> (String, Exit) {
    let mut output = Vec::new();
    loop {
        match wire::receive(stream).unwrap() {
            Event::Stdout(text) | Event::Stderr(text) => output.extend(text),
            Event::Ended(exit) => return (String::from_utf8(output).unwrap(), exit),
            Event::Started { .. } => {}
        }
    }
}

#[test]
fn commands_get_their_user_input_terminal_signals_and_status() {
    let mut guest = Guest::boot(&[]);
    assert_eq!(guest.run(sh("echo hi; exit 3")), ("hi\n".into(), Exit::Code(3)));
    assert_eq!(guest.sh("/bin/bash -c 'yes | head -1'; cut -d' ' -f19 /proc/self/stat"), "y\n0\n");
    let program = |name: &str| Exec { argv: vec![name.into()], ..Exec::default() };
    assert_eq!(guest.run(program("absent")).1.code(), 127);
    assert_eq!(guest.run(program("/etc/passwd")).1.code(), 126);
    assert_eq!(guest.run(Exec { workdir: Some("/absent".into()), ..sh("") }).1.code(), 125);
    let user = Exec { user: Some("user".into()), ..sh("echo $(id -u) $HOME > /dev/stdout") };
    assert_eq!(guest.run(user).0, "1000 /home/user\n");
    let late = Exec { timeout: Some(Duration::from_millis(50)), ..sh("sleep 999") };
    assert_eq!(guest.run(late).1, Exit::TimedOut);
    let long = "0123456\n".repeat(300_000);
    assert!(guest.feed(sh("cat"), long.as_bytes()) == (long, Exit::Code(0)));

    guest.sh("(while [ ! -e /go ]; do sleep 0.1; done; seq 99999 && touch /survived) &");
    guest.sh("touch /go; until [ -e /survived ]; do sleep 0.1; done");

    let terminal = Some(TerminalSize { rows: 24, columns: 80 });
    let (stream, pid) = guest.start(Exec { terminal, ..sh("read x; stty size < /dev/tty; cat") });
    guest.ask(Service::Resize { pid, size: TerminalSize { rows: 5, columns: 7 } }).unwrap();
    (&stream).write_all(b"\n").and(stream.shutdown(Shutdown::Write)).unwrap();
    assert_eq!(guest.with(&stream, finish), ("\r\n5 7\r\n".into(), Exit::Code(0)));

    let (stream, pid) = guest.start(Exec { argv: vec!["cat".into()], ..Exec::default() });
    guest.ask(Service::Signal { pid, signal: 15 }).unwrap();
    assert_eq!(guest.with(&stream, finish).1, Exit::Signal(15));
    assert!(guest.ask(Service::Signal { pid: 1, signal: 9 }).is_err());

    assert!(guest.ask(Service::Tcp { port: 80 }).unwrap_err().contains("refused"));
    guest.sh("nc -l -p 80 -e echo served & until netstat -ltn | grep -q :80; do sleep 0.1; done");
    let reply = guest.talk(Service::Tcp { port: 80 }, |stream| {
        wire::receive::<Outcome>(stream).unwrap().unwrap();
        io::read_to_string(stream).unwrap()
    });
    assert_eq!(reply, "served\n");
}

#[test]
fn a_wake_renews_identity_ends_attached_commands_and_runs_hooks() {
    let mut guest = Guest::boot(&[]);
    let hook = "/etc/ramet/post-clone.d/10-note";
    guest.sh(&format!(
        "mkdir -p $(dirname {hook}); printf '#!/bin/sh\\nhostname >> /seen' > {hook}; chmod +x {hook}"
    ));
    let (_stream, attached) = guest.start(sh("sleep 999"));
    let (_, detached) = guest.start(Exec { detach: true, ..sh("sleep 999") });
    guest.freeze();
    guest.machine.channel.tell(Control::Thaw);
    guest.sh(&format!("kill -0 {attached} {detached} && [ ! -e /seen ]"));

    guest.freeze();
    let defaults =
        Defaults { env: vec!["A=b".into()], workdir: Some("/w".into()), ..Defaults::default() };
    let clock = Some(Duration::from_secs(4_000_000_000));
    guest.wake(Wake { clock, defaults: Some(defaults), ..wake("two") }).unwrap();
    guest.sh(&format!("while kill -0 {attached}; do sleep 0.1; done; kill -0 {detached}"));
    assert_eq!(
        guest.sh("echo $(date +%Y) $A $PWD $HOSTNAME $(cat /etc/hostname /seen)"),
        "2096 b /w two two two\n"
    );
    assert_eq!(
        guest.sh("cat /etc/machine-id /proc/sys/kernel/random/boot_id; tail -1 /etc/hosts"),
        format!("{}\n03030303-0303-0303-0303-030303030303\n127.0.1.1\ttwo\n", "02".repeat(16))
    );

    guest.sh(&format!("echo '; exit 7' >> {hook}"));
    guest.freeze();
    guest.wake(Wake { identity: None, ..wake("") }).unwrap();
    guest.freeze();
    let error = guest.wake(wake("three")).unwrap_err();
    assert!(error.contains(hook) && error.contains("status 7"), "{error}");
}

#[test]
fn a_layer_may_replace_mount_points_and_survives_a_shutdown() {
    let mut guest = Guest::boot(&[]);
    let mut layer = tar::Builder::new(Vec::new());
    for path in ["etc/hosts", "etc/hostname", "dev/null", "run/file", ".wh.proc", "kept"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(3);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        layer.append_data(&mut header, path, &b"yes"[..]).unwrap();
    }
    let layer = layer.into_inner().unwrap();
    guest.apply(&layer);
    guest.apply(&layer);
    guest.sh("[ -c /dev/null -a ! -e /run/file ]");
    guest.machine.channel.shut_down(TIMEOUT).unwrap();

    guest.machine = Machine::start(&guest.spec).unwrap();
    guest.wake(wake("again")).unwrap();
    assert_eq!(guest.sh("cat /kept /etc/hostname; ! dmesg | grep recovery"), "yesagain\n");
}

#[test]
fn a_flush_reaches_the_disk_and_a_stuck_one_holds_nothing_up() {
    let mut guest = Guest::boot(&[]);
    let set_write_limit = |guest: &mut Guest, limit: &str| {
        guest.sh(&format!(
            "echo $(cat /sys/block/vda/dev) wbps={limit} > /sys/fs/cgroup/workloads/io.max"
        ));
    };
    guest.sh("echo +io +memory > /sys/fs/cgroup/cgroup.subtree_control");
    set_write_limit(&mut guest, "4096");
    guest.sh("head -c 8000000 /dev/zero > /slow");
    guest.machine.channel.tell(Control::Flush);
    assert_eq!(guest.sh("echo alive"), "alive\n");
    let overtaken = guest.machine.channel.ask(Control::Freeze, TIMEOUT).unwrap();
    assert!(matches!(overtaken, Control::Flushed(Err(_))), "{overtaken:?}");
    assert_eq!(guest.machine.channel.next_answer(TIMEOUT).unwrap(), Control::Frozen(Ok(())));
    guest.machine.channel.tell(Control::Thaw);
    set_write_limit(&mut guest, "max");

    // The flush of a frozen guest, and then a power cut.
    guest.sh("echo kept > /file; sleep 999 > /dev/null 2>&1 &");
    guest.freeze();
    assert_eq!(
        guest.machine.channel.ask(Control::Flush, TIMEOUT).unwrap(),
        Control::Flushed(Ok(()))
    );
    guest.machine.kill();
    guest.machine = Machine::start(&guest.spec).unwrap();
    guest.wake(wake("again")).unwrap();
    assert_eq!(guest.sh("cat /file"), "kept\n");
}

#[test]
#[expect(unsafe_code, reason = "unshare")]
fn a_machine_waits_while_the_real_disk_is_full_and_then_goes_on() {
    // SAFETY: the descriptor table, which is what makes `unshare` unsafe, is not among the flags.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.expect("this test needs root");
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let small = Path::new(env!("CARGO_TARGET_TMPDIR")).join("small-disk");
    fs::create_dir_all(&small).unwrap();
    mount("tmpfs", &small, "tmpfs", MountFlags::empty(), c"size=128m").unwrap();
    let mut guest = Guest::boot_in(tempfile::tempdir_in(&small).unwrap(), &[]);

    let ballast = small.join("ballast");
    io::copy(&mut io::repeat(1), &mut fs::File::create(&ballast).unwrap()).unwrap_err();
    let write = sh("head -c 4000000 /dev/urandom > /f && sync /f && echo written");
    let (stream, _) = guest.start(write);
    // Until the machine has stopped, it answers.
    while guest.machine.channel.run(sh("true"), Duration::from_secs(2)).is_ok() {}
    fs::remove_file(ballast).unwrap();
    assert_eq!(guest.with(&stream, finish), ("written\n".into(), Exit::Code(0)));
}

#[test]
fn the_agent_answers_through_memory_exhaustion_and_a_fork_bomb() {
    let mut guest = Guest::boot(&[]);
    assert_eq!(guest.run(sh("exec dd if=/dev/zero of=/dev/null bs=200M")).1.code(), 137);
    guest.sh("echo 40 > /sys/fs/cgroup/workloads/pids.max");
    let (_stream, pid) = guest.start(sh("(while :; do sleep 999 & done); exec cat"));
    let full = || Exec {
        argv: ["grep", "max [1-9]", "/sys/fs/cgroup/workloads/pids.events"].map(Into::into).into(),
        ..Exec::default()
    };
    assert!((0..1000).any(|_| guest.run(full()).1 == Exit::Code(0)));
    guest.ask(Service::Signal { pid, signal: 9 }).unwrap();
}

#[test]
fn a_wake_sets_the_link_and_resets_outside_connections() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    // The guest reaches this one server, and nothing else.
    let forward = format!("guestfwd=tcp:10.0.2.9:80-tcp:{}", server.local_addr().unwrap());
    let network = format!("user,id=n,restrict=on,{forward}");
    let nic = "virtio-net-pci,netdev=n,host_mtu=9000,romfile=";
    let mut guest = Guest::boot(&["-netdev", &network, "-device", nic]);
    let link = "cat /sys/class/net/eth0/mtu; ip route | grep -o 'default via 10.0.2.2' || true";
    assert_eq!(guest.sh(link), "9000\n");
    let online = || Wake { network: true, ..wake("online") };
    guest.wake(online()).unwrap();
    assert_eq!(guest.sh(link), "9000\ndefault via 10.0.2.2\n");

    guest.sh("(sleep 999 | nc 10.0.2.9 80) & nc -l -p 81 -e sleep 999 &");
    guest.sh(
        "until netstat -ltn | grep -q :81; do sleep 0.1; done; (sleep 999 | nc 127.0.0.1 81) &",
    );
    let count = "netstat -tn | grep -c ESTABLISHED";
    guest.sh(&format!("until [ $({count}) = 3 ]; do sleep 0.1; done"));
    guest.freeze();
    guest.wake(online()).unwrap();
    assert_eq!(guest.sh(count), "2\n");
    guest.freeze();
    guest.wake(wake("offline")).unwrap();
    assert_eq!(guest.sh(link), "9000\n");
}
