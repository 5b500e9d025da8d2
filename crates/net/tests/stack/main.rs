//! The stack against a second smoltcp that plays the guest, and servers on loopback.

mod closing;
mod guest;
mod rewind;

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::thread;
use std::time::Duration;

use ramet_net::Policy;
use ramet_protocol::link::GATEWAY;
use rustix::net::{self, SendFlags};
use simple_dns::rdata::{RData, TXT};
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};
use smoltcp::phy;
use smoltcp::socket::tcp;
use smoltcp::time::Instant;

use self::guest::{Guest, MTU, question};

fn framed(message: &[u8]) -> Vec<u8> {
    [&u16::try_from(message.len()).unwrap().to_be_bytes(), message].concat()
}

fn read_framed(mut from: impl Read) -> Vec<u8> {
    let mut length = [0; 2];
    from.read_exact(&mut length).unwrap();
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    from.read_exact(&mut message).map(|()| message).unwrap()
}

/// Answers only over TCP, with an address and 10 kB of text.
fn long_winded_resolver() -> SocketAddr {
    let both = |_| {
        let (listener, port) = listener();
        Some((listener, UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok()?))
    };
    let (listener, socket) = (0..100).find_map(both).unwrap();
    let at = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let mut reply = Packet::parse(&buffer[..length]).unwrap().into_reply();
            reply.set_flags(PacketFlag::TRUNCATION);
            socket.send_to(&reply.build_bytes_vec().unwrap(), from).unwrap();

            let mut stream = listener.accept().unwrap().0;
            let query = read_framed(&stream);
            let text = "t".repeat(250);
            let mut reply = Packet::parse(&query).unwrap().into_reply();
            let texts = vec![RData::TXT(TXT::new().with_string(&text).unwrap()); 40];
            for data in texts.into_iter().chain([RData::A(Ipv4Addr::new(1, 2, 3, 4).into())]) {
                let name = reply.questions[0].qname.clone();
                reply.answers.push(ResourceRecord::new(name, CLASS::IN, 60, data));
            }
            stream.write_all(&framed(&reply.build_bytes_vec().unwrap())).unwrap();
        }
    });
    at
}

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Answers every question with `address`.
fn resolver(address: Ipv4Addr) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let at = socket.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let mut reply = Packet::parse(&buffer[..length]).unwrap().into_reply();
            reply.answers.push(ResourceRecord::new(
                reply.questions[0].qname.clone(),
                CLASS::IN,
                60,
                RData::A(address.into()),
            ));
            socket.send_to(&reply.build_bytes_vec().unwrap(), from).unwrap();
        }
    });
    at
}

#[test]
fn a_long_stream_crosses_both_ways_and_each_side_closes_on_its_own() {
    let (server, port) = listener();
    thread::spawn(move || {
        let (mut stream, _) = server.accept().unwrap();
        let mut all = Vec::new();
        stream.read_to_end(&mut all).unwrap();
        stream.write_all(&all).unwrap();
    });
    let mut data = vec![0; 16 << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let mut guest = Guest::allowing(&[&format!("127.0.0.1:{port}")], vec![]);
    let handle = guest.connect(port).unwrap();
    let mut sent = 0;
    let mut echoed = Vec::new();
    guest.until(|sockets| {
        let socket = sockets.get_mut::<tcp::Socket>(handle);
        sent += socket.send_slice(&data[sent..]).unwrap_or(0);
        if sent == data.len() {
            socket.close();
        }
        (socket.recv(|bytes| (bytes.len(), echoed.extend_from_slice(bytes)))
            == Err(tcp::RecvError::Finished))
        .then_some(())
    });
    assert!(echoed == data);
    assert_eq!(guest.finish(), "");
}

#[test]
fn an_upload_is_delivered_whole_to_a_peer_that_closed_its_side_first() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let handle = guest.connect(port).unwrap();
    let (mut stream, _) = server.accept().unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    guest.until(|sockets| {
        (sockets.get::<tcp::Socket>(handle).state() == tcp::State::CloseWait).then_some(())
    });
    let reader = thread::spawn(move || std::io::copy(&mut stream, &mut std::io::sink()).unwrap());
    let socket = guest.sockets.get_mut::<tcp::Socket>(handle);
    socket.send_slice(&vec![1; 900_000]).unwrap();
    socket.close();
    guest.until(|_| reader.is_finished().then_some(()));
    assert_eq!(reader.join().unwrap(), 900_000);
}

#[test]
fn resets_cross_in_both_directions() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let handle = guest.connect(port).unwrap();
    guest.sockets.get_mut::<tcp::Socket>(handle).abort();
    guest.until(|_| Some(()));
    assert_eq!(
        server.accept().unwrap().0.read(&mut [0]).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );

    let handle = guest.connect(port).unwrap();
    net::sockopt::set_socket_linger(server.accept().unwrap().0, Some(Duration::ZERO)).unwrap();
    guest.until(|sockets| {
        (sockets.get::<tcp::Socket>(handle).state() == tcp::State::Closed).then_some(())
    });

    drop(server);
    assert!(guest.connect(port).is_none());
}

#[test]
fn a_denied_connection_is_refused_and_logged_at_a_bounded_rate() {
    let (server, port) = listener();
    let mut guest = Guest::start(Policy::Public, vec![]);
    for _ in 0..100 {
        assert!(guest.connect(port).is_none());
    }
    let log = guest.finish();
    assert!(
        log.starts_with(&format!(
            "network: denied TCP to 127.0.0.1:{port}: the address is the host's loopback"
        )),
        "{log}"
    );
    assert!(log.lines().count() < 100 && log.contains("too many denials"), "{log}");
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err());
}

#[test]
fn connections_past_the_limit_are_refused_until_one_ends() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let mut open = Vec::new();
    while let Some(handle) = guest.connect(port) {
        drop(server.accept().unwrap());
        open.push(handle);
    }
    assert_eq!(open.len(), 512);
    guest.sockets.get_mut::<tcp::Socket>(open[0]).close();
    guest.until(|sockets| (!sockets.get::<tcp::Socket>(open[0]).is_open()).then_some(()));
    assert!(guest.connect(port).is_some());
}

#[test]
fn datagrams_cross_whole() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut buffer = vec![0; MTU];
        let (length, from) = server.recv_from(&mut buffer).unwrap();
        server.send_to(&buffer[..length], from).unwrap();
    });
    assert_eq!(Guest::allowing(&["127.0.0.1"], vec![]).exchange(port, &[9; 30_000]), [9; 30_000]);
}

#[test]
fn a_datagram_too_long_for_the_link_is_dropped_and_not_cut() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let handle = guest.send_datagram(server.local_addr().unwrap().port(), b"?");
    let (_, from) = server.recv_from(&mut [0]).unwrap();
    server.send_to(&[1; 65_500], from).unwrap();
    server.send_to(b"short", from).unwrap();
    assert!(guest.receive_datagram(handle) == b"short");
}

#[test]
fn only_listed_names_resolve_and_a_silent_resolver_is_passed_over() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let public = Ipv4Addr::new(1, 2, 3, 4);
    let mut guest =
        Guest::allowing(&["*.good.test"], vec![silent.local_addr().unwrap(), resolver(public)]);
    assert_eq!(guest.resolve("A.Good.test", TYPE::A), (RCODE::NoError, vec![public]));
    assert_eq!(guest.resolve("a.good.test", TYPE::AAAA), (RCODE::NoError, vec![]));
    assert_eq!(guest.resolve("bad.test", TYPE::A), (RCODE::NameError, vec![]));
    assert_eq!(guest.resolve("\x1b.good.test", TYPE::A), (RCODE::NameError, vec![]));
    assert_eq!(guest.finish(), "network: denied the name bad.test: no --allow rule lists it\n");
}

#[test]
fn an_answer_too_long_for_a_datagram_comes_over_tcp_under_the_same_policy() {
    let mut guest = Guest::allowing(&["good.test"], vec![long_winded_resolver()]);
    assert_eq!(guest.resolve("good.test", TYPE::A).1, [Ipv4Addr::new(1, 2, 3, 4)]);
    let short = guest.exchange(53, &question("good.test", TYPE::TXT));
    assert!(short.len() <= 512 && Packet::parse(&short).unwrap().has_flags(PacketFlag::TRUNCATION));

    let handle = guest.connect(53).unwrap();
    let socket = guest.sockets.get_mut::<tcp::Socket>(handle);
    let [good, bad] = ["good.test", "bad.test"].map(|name| framed(&question(name, TYPE::TXT)));
    socket.send_slice(&[good, bad.repeat(200)].concat()).unwrap();
    socket.close();
    let mut replies = Vec::new();
    guest.until(|sockets| {
        let socket = sockets.get_mut::<tcp::Socket>(handle);
        socket.recv(|bytes| (bytes.len(), replies.extend_from_slice(bytes))).err()
    });
    let mut replies = &replies[..];
    assert_eq!(Packet::parse(&read_framed(&mut replies)).unwrap().answers.len(), 41);
    for _ in 0..200 {
        assert_eq!(Packet::parse(&read_framed(&mut replies)).unwrap().rcode(), RCODE::NameError);
    }

    let handle = guest.connect(53).unwrap();
    guest.sockets.get_mut::<tcp::Socket>(handle).send_slice(&[0xff; 10_000]).unwrap();
    guest.until(|sockets| (!sockets.get::<tcp::Socket>(handle).is_open()).then_some(()));
}

#[test]
fn a_name_for_the_host_resolves_only_if_the_address_is_listed() {
    let resolvers = vec![resolver(Ipv4Addr::LOCALHOST)];
    assert_eq!(
        Guest::start(Policy::Public, resolvers.clone()).resolve("a.test", TYPE::A),
        (RCODE::NameError, vec![])
    );
    assert_eq!(
        Guest::allowing(&["a.test", "127.0.0.1:80"], resolvers).resolve("a.test", TYPE::A),
        (RCODE::NoError, vec![GATEWAY])
    );
}

#[test]
fn malformed_frames_do_not_stop_the_stack() {
    let mut guest = Guest::allowing(&[], vec![]);
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let mut message = vec![0; 128];
        random.fill(&mut message);
        message[24..26].copy_from_slice(&[8, [0, 0, 0, 6][random.usize(..4)]]);
        let protocol = [1, 6, 17][random.usize(..3)];
        message[26..42].copy_from_slice(&[
            random.u8(0x44..0x48),
            0,
            0,
            random.u8(..110),
            0,
            0,
            0,
            0,
            64,
            protocol,
            0,
            0,
            10,
            0,
            2,
            15,
        ]);
        if random.bool() {
            message[42..52].copy_from_slice(&[10, 0, 2, 2, 4, 0, 0, 53, 0, random.u8(..80)]);
        }
        if message[26] > 0x44 {
            smoltcp::wire::Ipv4Packet::new_unchecked(&mut message[26..]).fill_checksum();
        }
        message.truncate(random.usize(1..400));
        net::send(&guest.wire.0, &message, SendFlags::empty()).unwrap();
        while phy::Device::receive(&mut guest.wire, Instant::ZERO).is_some() {}
    }
    assert_eq!(guest.resolve("a.test", TYPE::A).0, RCODE::NameError);
}
