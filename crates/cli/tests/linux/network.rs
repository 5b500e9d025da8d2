//! `--net`, `--allow` and `-p`, against servers of the tests' own on loopback.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};

use crate::common::{Home, Vm, eventually, scaled, stdout};
use crate::registry::shell;
use crate::{warm, warm_clone};

/// The guest knows it as 10.0.2.2.
pub fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

pub fn greeter() -> u16 {
    let (listener, port) = listener();
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| _ = stream.unwrap().write_all(b"hello\n"))
    });
    port
}

pub fn dial(port: u16) -> String {
    format!("nc 10.0.2.2 {port} 2>&1; true")
}

/// A line of `/proc/PID/status`, for each process that holds the other end of a connection on loopback.
pub fn status_at_far_end(stream: &TcpStream, field: &str) -> String {
    let near = stream.local_addr().unwrap().port();
    let far = stream.peer_addr().unwrap().port();
    let script = format!(
        r#"inode=$(awk '$2 ~ /:{far:04X}$/ && $3 ~ /:{near:04X}$/ {{ print $10 }}' /proc/net/tcp)
        for fds in $(find /proc/[0-9]*/fd -lname "socket:?$inode?" -printf '%h\n'); do
            awk '/^{field}:/ {{ print $2 }}' $fds/../status
        done"#
    );
    shell("/".as_ref(), &script)
}

pub fn clone_with(flags: &str) -> Vm<'static> {
    Home::linux().start_one(&format!("clone {} {flags}", warm()))
}

#[test]
fn a_guest_reaches_only_what_its_own_policy_allows() {
    let home = Home::linux();
    let open = greeter();
    let closed = greeter();
    let vm = clone_with(&format!("--allow 127.0.0.1:{open}"));
    assert_eq!(vm.sh(&dial(open)), "hello");
    assert!(vm.sh(&dial(closed)).contains("refused"));
    assert!(vm.sh("nslookup unlisted.test; true").contains("NXDOMAIN"));
    eventually("the denials are logged", || {
        let log = home.ok(&format!("logs {vm}"));
        log.contains(&format!("denied TCP to 127.0.0.1:{closed}"))
            && log.contains("denied the name unlisted.test")
    });

    let snapshot = vm.save();
    assert!(home.sh(&format!("run {snapshot}"), &dial(open)).contains("unreachable"));
    assert!(home.sh(&format!("run --net {snapshot}"), &dial(open)).contains("refused"));
    assert_eq!(
        home.sh(&format!("run --allow 127.0.0.1:{closed} {snapshot}"), &dial(closed)),
        "hello"
    );
    assert!(home.start_one(&format!("fork {vm}")).sh(&dial(open)).contains("unreachable"));

    home.ok(&format!("restore {vm} {snapshot}"));
    assert_eq!(vm.sh(&dial(open)), "hello");
}

#[test]
fn long_streams_and_datagrams_cross_unchanged() {
    let (listener, port) = listener();
    let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut data = vec![0; scaled(1 << 20, 100 << 20)];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let server = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        let mut back = Vec::new();
        stream.write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        stream.read_to_end(&mut back).unwrap();
        back == data
    });
    let vm = clone_with("--allow 127.0.0.1");
    vm.sh(&format!("nc 10.0.2.2 {port} -e sh -c 'dd bs=1M of=/data; dd bs=1M if=/data'"));
    assert!(server.join().unwrap());

    // TFTP is the one BusyBox client that shows what a datagram held. The answer is an error with a text.
    let udp = datagrams.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let mut request = [0; 512];
        let (_, guest) = datagrams.recv_from(&mut request).unwrap();
        datagrams.send_to(&[&[0, 5, 0, 0], &request[2..10]].concat(), guest)
    });
    assert!(
        vm.sh(&format!("tftp -g -l /dev/null -r reflect 10.0.2.2 {udp} 2>&1; true"))
            .contains("(0) reflect")
    );
}

#[test]
fn a_connection_that_was_open_at_capture_ends_in_the_clone_and_at_a_rewind() {
    let home = Home::linux();
    let (listener, port) = listener();
    let vm = clone_with("--allow 127.0.0.1");
    let hold = format!("(echo open; sleep 1000) | (nc 10.0.2.2 {port}; touch /ended)");
    let accept = || {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        stream.read_line(&mut String::new()).unwrap();
        stream
    };
    home.sh(&format!("exec -d {vm}"), &hold);
    let _original = accept();
    let snapshot = vm.save();

    let clone = home.start_one(&format!("clone {snapshot} --allow 127.0.0.1"));
    eventually("the clone's connection ends", || clone.sh("ls /").contains("ended"));
    assert!(!vm.sh("ls /").contains("ended"));

    home.sh(&format!("exec -d {clone}"), &hold);
    let mut abandoned = accept();
    home.ok(&format!("restore {clone} {snapshot}"));
    assert_eq!(clone.inspect()["restore"]["rewound"], true);
    assert_eq!(abandoned.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn datagrams_sent_to_a_paused_vm_do_not_reach_it_after_a_rewind() {
    let home = Home::linux();
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let vm = clone_with("--allow 127.0.0.1");
    home.sh(&format!("exec -d {vm}"), &format!("tftp -g -l /dev/null -r file 10.0.2.2 {port}"));
    let (_, guest) = server.recv_from(&mut [0]).unwrap();
    home.ok(&format!("pause {vm}"));
    // More than the guest has buffers for, so that some wait on the link.
    for _ in 0..5000 {
        server.send_to(&[7; 1000], guest).unwrap();
        std::thread::yield_now();
    }

    home.ok(&format!("restore {vm} {}", warm()));
    assert_eq!(vm.inspect()["restore"]["rewound"], true);
    // The greeting comes behind whatever was waiting.
    assert_eq!(vm.sh(&dial(greeter())), "hello");
    let delivered_and_unwanted = "awk '/^Udp: [0-9]/ { print $2, $3 }' /proc/net/snmp";
    assert_eq!(vm.sh(delivered_and_unwanted), "0 0");
}

#[test]
fn a_published_port_needs_no_network_and_lasts_as_long_as_its_vm() {
    let home = Home::linux();
    let source = warm_clone();
    home.sh(&format!("exec -d {source}"), "nc -ll -p 7 -e cat");
    eventually("the server listens", || source.sh("netstat -ltn").contains(":7 "));
    let vm = home.start_one(&format!("fork {source} -p 0:7"));
    let address = || vm.inspect()["ports"][0]["host"].as_str().unwrap().to_owned();
    let echo = |address: &str| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(b"echo").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    let first = address();
    assert!(first.starts_with("127.0.0.1:"));
    assert_eq!(echo(&first), "echo");

    let mut stream = TcpStream::connect(&first).unwrap();
    stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).unwrap();
    eventually("only a confined process holds the connection", || {
        status_at_far_end(&stream, "Seccomp") == "2"
    });
    let mut data = vec![0; scaled(2 << 20, 64 << 20)];
    fastrand::Rng::with_seed(2).fill(&mut data);
    let mut back = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut back).unwrap();
    });
    assert!(back == data);

    home.refuses(&format!("clone {} --name rival -p {first}:7", warm()), "in use");
    home.refuses("inspect rival", "no VM named");

    home.ok(&format!("hibernate {vm}"));
    eventually("the port is free", || TcpListener::bind(&first).is_ok());
    home.ok(&format!("resume {vm}"));
    assert_eq!(echo(&address()), "echo");
}

#[test]
fn a_cut_stream_on_a_published_port_is_reset_at_its_other_end() {
    let home = Home::linux();
    let vm = clone_with("-p 0:7");
    let serve = "nc -ll -p 7 -e sh -c 'echo open; cat 2>/error; echo ended; sleep 1000'";
    home.sh(&format!("exec -d {vm}"), serve);
    eventually("the server listens", || vm.sh("netstat -ltn").contains(":7 "));
    let address = vm.inspect()["ports"][0]["host"].as_str().unwrap().to_owned();
    let expect = |mut stream: &TcpStream, line: &str| {
        let mut bytes = vec![0; line.len()];
        stream.read_exact(&mut bytes).unwrap();
        assert_eq!(bytes, line.as_bytes());
    };

    let aborted = TcpStream::connect(&address).unwrap();
    expect(&aborted, "open\n");
    rustix::net::sockopt::set_socket_linger(aborted, Some(std::time::Duration::ZERO)).unwrap();
    eventually("the server sees a reset", || vm.sh("cat /error").contains("reset"));

    let mut waiting = TcpStream::connect(&address).unwrap();
    waiting.shutdown(Shutdown::Write).unwrap();
    expect(&waiting, "open\nended\n");
    home.ok(&format!("restore {vm} {}", warm()));
    assert_eq!(waiting.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn many_clones_at_once_each_have_a_network() {
    let home = Home::linux();
    let (listener, port) = listener();
    let count = scaled(3, 64);
    let clones = home.start(&format!("clone {} -n {count} --allow 127.0.0.1:{port}", warm()));
    let call = format!("nc 10.0.2.2 {port} -e sh -c 'hostname; read word; echo $word $HOSTNAME'");
    let streams: Vec<_> = clones
        .iter()
        .map(|clone| {
            home.sh(&format!("exec -d {clone}"), &call);
            BufReader::new(listener.accept().unwrap().0)
        })
        .collect();
    for (clone, mut stream) in clones.iter().zip(streams) {
        stream.get_mut().write_all(b"still\n").unwrap();
        assert_eq!(std::io::read_to_string(stream).unwrap(), format!("{clone}\nstill {clone}\n"));
    }
}

/// Inside the emulated host, Ramet joins a VM to its network as it does on hardware: with no tunnel.
#[test]
fn a_network_and_a_port_work_beside_their_vm() {
    let home = Home::emulated();
    let snapshot = crate::warm_in_emulated_host();
    let script = format!(
        "export RAMET_HOME=/store; nc -l -p 7001 -e echo out &
         ramet clone {snapshot} --name beside --allow 127.0.0.1:7001 -p 7002:7 >/dev/null
         ramet exec beside -- sh -c 'nc 10.0.2.2 7001; nc 10.0.2.2 7002 2>/dev/null'
         ramet exec -d beside -- nc -l -p 7 -e echo in >/dev/null
         until nc 127.0.0.1 7002 | grep in; do usleep 50000; done
         ramet logs beside | grep -o 'denied TCP to [0-9.:]*[0-9]'; ramet rm -f beside >/dev/null"
    );
    assert_eq!(
        home.sh("host exec --timeout 600s", &script),
        "out\nin\ndenied TCP to 127.0.0.1:7002"
    );
}

/// Where a name server listens that gives every name this address.
pub fn resolver([a, b, c, d]: [u8; 4]) -> String {
    let resolver = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = resolver.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, from)) = resolver.recv_from(&mut query) {
            let name = query[12..].split(|byte| *byte == 0).next().unwrap();
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            let answer = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, a, b, c, d];
            resolver.send_to(&[&header, name, &[0, 0, 1, 0, 1], &answer].concat(), from).unwrap();
        }
    });
    address
}

#[test]
fn a_listed_name_is_resolved_and_reached() {
    let port = greeter();
    let mut run = Home::linux()
        .command(&format!("run --allow *.ramet.test --allow 127.0.0.1:{port} {}", warm()));
    run.env("RAMET_DNS", resolver([127, 0, 0, 1]));
    assert_eq!(stdout(run.args(["--", "nc", "a.ramet.test", &port.to_string()])), "hello");
}
