//! Every byte or a reset, in every order of closing.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{RecvError, State};

use crate::guest::Guest;
use crate::listener;

/// How long the loop rests when nothing has moved.
const REST: Duration = Duration::from_micros(200);
/// After this many rests in a row, the buffers on the way are taken to be full.
const RESTS_WHEN_FULL: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Clean,
    Reset,
}

/// When a side closes, once it has written all that it means to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Closing {
    AtOnce,
    /// Once the other side has closed, whether or not its bytes have been read.
    AfterTheOther,
    AfterReadingAll,
    WithReset,
}

#[derive(Clone, Copy)]
enum Reading {
    Eager,
    /// Only while nothing else moves, so that every buffer on the way stays full.
    Slow,
    /// Not until nothing has moved for a long time. Both sides close first if they can.
    Late,
}

/// One of the two programs that talk to each other.
trait Socket {
    fn write(&mut self, bytes: &[u8]) -> usize;
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, End>;
    /// Returns whether the stack has taken note.
    fn finish(&mut self) -> bool;
    fn reset(&mut self);
}

struct GuestSocket<'a>(&'a mut Guest, SocketHandle);

impl Socket for GuestSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> usize {
        self.0.tcp(self.1).send_slice(bytes).unwrap_or(0)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, End> {
        self.0.tcp(self.1).recv_slice(buffer).map_err(|error| match error {
            RecvError::Finished => End::Clean,
            RecvError::InvalidState => End::Reset,
        })
    }

    fn finish(&mut self) -> bool {
        let socket = self.0.tcp(self.1);
        // In this state smoltcp would stop seeing the stack's window open.
        if socket.state() != State::CloseWait || socket.send_queue() == 0 {
            socket.close();
        }
        matches!(socket.state(), State::FinWait2 | State::TimeWait | State::Closed)
    }

    fn reset(&mut self) {
        self.0.tcp(self.1).abort();
    }
}

struct PeerSocket {
    /// None once it has been reset, by either side. The kernel reports that only once.
    stream: Option<TcpStream>,
}

impl PeerSocket {
    fn attempt(
        &mut self,
        call: impl FnOnce(&TcpStream) -> std::io::Result<usize>,
    ) -> Option<usize> {
        let result = call(self.stream.as_ref()?);
        if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.stream = None;
        }
        result.ok()
    }
}

impl Socket for PeerSocket {
    fn write(&mut self, bytes: &[u8]) -> usize {
        self.attempt(|mut stream| stream.write(bytes)).unwrap_or(0)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, End> {
        match self.attempt(|mut stream| stream.read(buffer)) {
            Some(0) => Err(End::Clean),
            None if self.stream.is_none() => Err(End::Reset),
            count => Ok(count.unwrap_or(0)),
        }
    }

    fn finish(&mut self) -> bool {
        if let Some(stream) = &self.stream {
            _ = stream.shutdown(Shutdown::Write);
        }
        true
    }

    fn reset(&mut self) {
        if let Some(stream) = self.stream.take() {
            sockopt::set_socket_linger(stream, Some(Duration::ZERO)).unwrap();
        }
    }
}

struct Program<'a> {
    data: &'a [u8],
    closing: Closing,
    reading: Reading,
    written: usize,
    has_closed: bool,
    received: Vec<u8>,
    end: Option<End>,
}

impl<'a> Program<'a> {
    /// Most streams end just as they fill the buffers, which take `capacity` bytes.
    fn new(noise: &'a [u8], capacity: usize, closing: Closing, random: &mut Rng) -> Self {
        let length = match random.u8(..8) {
            0 => 0,
            1 => random.usize(..100),
            2 => random.usize(..capacity * 3 / 2),
            _ => capacity - random.usize(..200_000),
        };
        let data = &noise[random.usize(..1000)..][..length];
        let readings = [Reading::Eager, Reading::Slow, Reading::Late, Reading::Late];
        let reading = random.choice(readings).unwrap();
        Self { data, closing, reading, written: 0, has_closed: false, received: vec![], end: None }
    }

    /// Returns whether any bytes moved.
    fn step(&mut self, socket: &mut dyn Socket, other: &Program, rests: u32) -> bool {
        let moved_before = self.written + self.received.len();
        if self.written < self.data.len() {
            self.written += socket.write(&self.data[self.written..]);
        } else if !self.has_closed {
            self.has_closed = match self.closing {
                Closing::AtOnce => socket.finish(),
                Closing::AfterTheOther => other.has_closed && socket.finish(),
                Closing::AfterReadingAll => self.end.is_some() && socket.finish(),
                Closing::WithReset => {
                    socket.reset();
                    true
                }
            };
        }
        let reads = match self.reading {
            Reading::Eager => true,
            Reading::Slow => rests > 0,
            Reading::Late => rests > RESTS_WHEN_FULL || !self.received.is_empty(),
        };
        if reads && self.end.is_none() {
            let mut buffer = [0; 50_001];
            match socket.read(&mut buffer) {
                Ok(count) => self.received.extend_from_slice(&buffer[..count]),
                Err(end) => self.end = Some(end),
            }
        }
        self.written + self.received.len() > moved_before
    }

    fn assert_heard(&self, other: &Program, case: &str) {
        let lengths = format!("{} of {} bytes", self.received.len(), other.data.len());
        assert!(other.data.starts_with(&self.received), "{case}: wrong bytes");
        if self.closing != Closing::WithReset && other.closing != Closing::WithReset {
            assert_eq!(self.end, Some(End::Clean), "{case}: after {lengths}");
        }
        if self.end == Some(End::Clean) {
            assert_ne!(other.closing, Closing::WithReset, "{case}: a reset passed for an end");
            assert!(self.received.len() == other.data.len(), "{case}: a clean end after {lengths}");
        }
    }
}

fn connected_pair() -> (Guest, SocketHandle, TcpStream) {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    // With no window scaling, the guest's own smoltcp never cuts a segment at its window's edge.
    let handle = guest.connect_with_window(port, u16::MAX.into()).unwrap();
    let (stream, _) = server.accept().unwrap();
    (guest, handle, stream)
}

/// How much of an upload the stack and the host's kernel take for a peer that does not read.
fn upload_capacity() -> usize {
    let (mut guest, handle, mut peer) = connected_pair();
    let mut written = 0;
    let mut rests = 0;
    peer.set_nodelay(true).unwrap();
    while rests < 10 * RESTS_WHEN_FULL {
        guest.poll();
        let count = guest.tcp(handle).send_slice(&[0; 50_000]).unwrap();
        written += count;
        // The kernel has room for more before it says so, and any event has the stack try again.
        peer.write_all(b".").unwrap();
        rests = rest_unless(count > 0, rests);
    }
    written - guest.tcp(handle).send_queue()
}

/// Returns the new number of rests in a row.
fn rest_unless(moved: bool, rests: u32) -> u32 {
    if moved {
        return 0;
    }
    std::thread::sleep(REST);
    rests + 1
}

fn converse(mut inside: Program, mut outside: Program, seed: u64) {
    let case = format!("seed {seed}, guest {:?}, peer {:?}", inside.closing, outside.closing);
    let (mut guest, handle, stream) = connected_pair();
    stream.set_nonblocking(true).unwrap();
    let mut peer = PeerSocket { stream: Some(stream) };

    let deadline = Instant::now() + Duration::from_secs(120);
    let mut rests = 0;
    while inside.end.is_none() || outside.end.is_none() {
        assert!(Instant::now() < deadline, "{case}: stuck");
        guest.poll();
        let guest_moved = inside.step(&mut GuestSocket(&mut guest, handle), &outside, rests);
        let peer_moved = outside.step(&mut peer, &inside, rests);
        rests = rest_unless(guest_moved || peer_moved, rests);
    }
    inside.assert_heard(&outside, &case);
    outside.assert_heard(&inside, &case);
}

#[test]
fn every_byte_arrives_or_the_connection_is_reset_in_every_order_of_closing() {
    use Closing::*;
    let orders = [
        // Twice, since only here can the guest's end close while the stack still holds its bytes.
        [AtOnce, AfterTheOther],
        [AtOnce, AfterTheOther],
        [AtOnce, AtOnce],
        [AtOnce, AfterReadingAll],
        [AfterTheOther, AtOnce],
        [AfterReadingAll, AtOnce],
        [WithReset, AtOnce],
        [WithReset, AfterReadingAll],
        [AtOnce, WithReset],
        [AfterReadingAll, WithReset],
    ];
    let capacity = upload_capacity();
    let mut noise = vec![0; 2 * capacity];
    Rng::with_seed(0).fill(&mut noise);
    let rounds = if std::env::var_os("RAMET_TEST_LONG").is_some() { 100 } else { 8 };
    for (seed, closings) in (0..).zip(orders.repeat(rounds)) {
        let mut random = Rng::with_seed(seed);
        let [inside, outside] =
            closings.map(|closing| Program::new(&noise, capacity, closing, &mut random));
        converse(inside, outside, seed);
    }
}

#[test]
fn an_upload_that_the_vms_end_cuts_is_reset_and_a_whole_one_is_not() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let [(_, mut cut), (whole_handle, whole)] = [(); 2].map(|()| {
        let handle = guest.connect(port).unwrap();
        guest.tcp(handle).send_slice(b"data").unwrap();
        (handle, server.accept().unwrap().0)
    });
    guest.tcp(whole_handle).close();
    guest.poll();
    guest.finish();
    assert_eq!(cut.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(std::io::read_to_string(whole).unwrap(), "data");
}

#[test]
fn connections_that_the_guest_closed_give_way_to_new_ones() {
    // Both ends of each connection are in this process.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let mut connections = Vec::new();
    for number in 0..700 {
        let handle = guest.connect_with_window(port, 1000).expect("there is room");
        guest.tcp(handle).send_slice(number.to_string().as_bytes()).unwrap();
        guest.tcp(handle).close();
        guest.until_state(handle, State::FinWait2);
        connections.push((handle, server.accept().unwrap().0));
    }
    for (number, (_, stream)) in connections.iter().enumerate() {
        assert_eq!(std::io::read_to_string(stream).unwrap(), number.to_string());
    }

    // The guest may only have half closed: the oldest is told, and the newest gets its answer.
    let (oldest, _) = connections[0];
    assert_eq!(guest.tcp(oldest).recv_slice(&mut [0]), Err(RecvError::InvalidState));
    let (newest, mut stream) = connections.pop().unwrap();
    stream.write_all(b"answer").unwrap();
    drop(stream);
    guest.until_state(newest, State::TimeWait);
    assert_eq!(guest.tcp(newest).recv_queue(), 6);
}

#[test]
fn a_port_that_the_guest_uses_again_leads_to_a_new_connection() {
    let (server, port) = listener();
    let mut guest = Guest::allowing(&["127.0.0.1"], vec![]);
    let forgotten = guest.connect(port).unwrap();
    let (mut first, _) = server.accept().unwrap();
    guest.sockets.remove(forgotten);
    guest.port -= 1;
    assert!(guest.connect(port).is_some());
    assert_eq!(first.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
