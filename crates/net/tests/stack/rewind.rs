//! Nothing from before a rewind is left in the stack after it.

use std::io::{ErrorKind, Read};
use std::net::UdpSocket;

use rustix::net::{self, RecvFlags};

use crate::guest::Guest;
use crate::listener;

#[test]
fn replies_that_waited_for_a_paused_guest_do_not_follow_the_marker() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    guest.send_datagram(port, b"?");
    let (_, old_flow) = server.recv_from(&mut [0]).unwrap();
    // More than the link's socket holds, so that the stack has a backlog too.
    for _ in 0..500 {
        server.send_to(&[1; 30_000], old_flow).unwrap();
        std::thread::yield_now();
    }

    guest.rewind();
    server.send_to(b"late", old_flow).unwrap();
    assert!(net::recv(&guest.wire.0, &mut [0], RecvFlags::DONTWAIT).is_err());
    guest.port -= 1;
    let handle = guest.send_datagram(port, b"?");
    let (_, new_flow) = server.recv_from(&mut [0]).unwrap();
    server.send_to(b"new", new_flow).unwrap();
    assert!(guest.receive_datagram(handle) == b"new");
}

#[test]
fn open_connections_are_reset() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    guest.connect(port).unwrap();
    let (mut stream, _) = server.accept().unwrap();
    guest.rewind();
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
