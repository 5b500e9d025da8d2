//! The confined process that moves the bytes of published ports, between sockets that it is handed.
//!
//! A client sees an orderly end only after the guest's last byte. Whatever else ends the connection,
//! the death of this process included, resets it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ramet_protocol::event_loop::{EventLoop, Interest, Ready, Source, WatchList};
use ramet_protocol::framing::{Decoder, Framing};
use ramet_protocol::ipc::{self, Fd};
use ramet_protocol::mux::CHUNK;
use ramet_protocol::service::Outcome;
use ramet_protocol::wire;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown, sockopt};
use serde::{Deserialize, Serialize};

/// How long the agent has to say whether it reached the port.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection to serve.
#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    pub client: Fd,
    /// A stream to the agent, which has yet to say whether it reached the port.
    pub guest: Fd,
    /// Is closed with the connection.
    pub ticket: Fd,
}

/// One of a connection's two sockets.
struct End {
    socket: Source<OwnedFd>,
    /// What was read from it, and the other end has not taken.
    pending: Vec<u8>,
    /// Nothing more will be read from it.
    finished: bool,
    /// Nothing more can be written to it.
    hung_up: bool,
}

struct Connection {
    client: End,
    guest: End,
    /// Until the agent has answered, when to give up on it.
    answer_deadline: Option<Instant>,
    /// Of the stream to the agent, both ways.
    framing: Framing,
    decoder: Decoder,
    /// The guest has been given the end of the client's stream.
    upload_ended: bool,
    _ticket: Fd,
}

#[derive(Debug, PartialEq)]
enum Status {
    Open,
    Over,
}

/// Serves the connections that `acceptor` hands over, until that closes.
pub fn relay(acceptor: &UnixStream) -> io::Result<()> {
    let mut event_loop = EventLoop::new()?;
    let acceptor = Source::new(acceptor);
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let mut list = WatchList::default();
        list.watch(&acceptor, Interest::IN);
        for connection in &connections {
            connection.watch(&mut list);
        }
        let ready = event_loop.wait(list)?;
        connections.retain_mut(|connection| matches!(connection.pump(&ready), Ok(Status::Open)));
        if ready.readable(&acceptor) {
            let Ok(handover) = ipc::receive(&acceptor) else { return Ok(()) };
            connections.push(Connection::new(handover));
        }
    }
}

impl Connection {
    fn new(Handover { client, guest, ticket }: Handover) -> Self {
        Self {
            client: End::new(client),
            guest: End::new(guest),
            answer_deadline: Some(Instant::now() + AGENT_TIMEOUT),
            framing: Framing::Raw,
            decoder: Decoder::Raw,
            upload_ended: false,
            _ticket: ticket,
        }
    }

    fn watch<'a>(&'a self, list: &mut WatchList<'a>) {
        if let Some(deadline) = self.answer_deadline {
            list.watch(&self.guest.socket, Interest::IN);
            return list.until(deadline);
        }
        self.client.watch(&self.guest, list);
        self.guest.watch(&self.client, list);
    }

    /// After an error, the connection is over too.
    fn pump(&mut self, ready: &Ready) -> io::Result<Status> {
        if let Some(deadline) = self.answer_deadline {
            return self.await_answer(deadline, ready);
        }
        self.client.hung_up |= ready.hung_up(&self.client.socket);
        self.guest.hung_up |= ready.hung_up(&self.guest.socket);
        match self.pump_upload(ready) {
            // A guest that has stopped listening may still have an answer on its way.
            Err(Errno::PIPE) => {
                self.client.finished = true;
                self.client.pending.clear();
            }
            other => other?,
        }
        self.pump_download(ready)?;

        // Once the guest's end is gone, a client that stays silent must not keep its place.
        let is_gone =
            |end: &End, other: &End| end.is_drained() && (end.hung_up || other.is_drained());
        if is_gone(&self.guest, &self.client) || is_gone(&self.client, &self.guest) {
            return Ok(Status::Over);
        }
        Ok(Status::Open)
    }

    fn await_answer(&mut self, deadline: Instant, ready: &Ready) -> io::Result<Status> {
        if ready.readable(&self.guest.socket) {
            self.guest.receive()?;
        }
        let Some((outcome, length)) = wire::decode::<Outcome>(&self.guest.pending)? else {
            let may_answer = !self.guest.finished && Instant::now() < deadline;
            return Ok(if may_answer { Status::Open } else { Status::Over });
        };
        if outcome.is_err() {
            return Ok(Status::Over);
        }
        // An agent that frames the stream says so after its outcome, in the same message.
        if let Ok(Some(((_, framing), _))) = wire::decode::<(Outcome, Framing)>(&self.guest.pending)
        {
            self.framing = framing;
            self.decoder = Decoder::new(framing);
        }
        self.guest.pending.drain(..length);
        self.answer_deadline = None;
        sockopt::set_socket_linger(&self.client.socket, Some(Duration::ZERO))?;
        Ok(Status::Open)
    }

    fn pump_upload(&mut self, ready: &Ready) -> Result<(), Errno> {
        let Self { client, guest, .. } = self;
        if client.should_receive(ready) && client.receive()? {
            self.framing.encode(&mut client.pending);
        }
        client.pass_on(&mut Decoder::Raw, guest)?;
        if client.is_drained() && !self.upload_ended && !guest.hung_up {
            shutdown(&guest.socket, Shutdown::Write)?;
            self.upload_ended = true;
        }
        Ok(())
    }

    fn pump_download(&mut self, ready: &Ready) -> Result<(), Errno> {
        if self.guest.should_receive(ready) && self.guest.receive()? && self.guest.finished {
            if self.download_was_cut() {
                return Err(Errno::CONNRESET);
            }
            shutdown(&self.client.socket, Shutdown::Write)?;
            sockopt::set_socket_linger(&self.client.socket, None)?;
        }
        self.guest.pass_on(&mut self.decoder, &self.client)
    }

    /// For a stream from the guest that has just ended.
    fn download_was_cut(&self) -> bool {
        match self.framing {
            Framing::Chunked => self.decoder.expects_more(),
            // The VMM half closes for an orderly end, and closes for any other. Once this side has
            // half closed too, the two look alike.
            Framing::Raw => self.guest.hung_up && !self.upload_ended,
        }
    }
}

impl End {
    fn new(socket: Fd) -> Self {
        Self {
            socket: Source::new(socket.take()),
            pending: Vec::with_capacity(CHUNK),
            finished: false,
            hung_up: false,
        }
    }

    fn wants_to_read(&self) -> bool {
        self.pending.is_empty() && !self.finished
    }

    fn should_receive(&self, ready: &Ready) -> bool {
        self.wants_to_read() && ready.readable(&self.socket)
    }

    /// Whether all that it will ever send has been passed on.
    fn is_drained(&self) -> bool {
        self.finished && self.pending.is_empty()
    }

    fn watch<'a>(&'a self, other: &Self, list: &mut WatchList<'a>) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.wants_to_read());
        interest.set(Interest::OUT, !other.pending.is_empty());
        // A hang-up would be reported again at every turn.
        if !(interest.is_empty() && self.hung_up) {
            list.watch(&self.socket, interest);
        }
    }

    /// Returns whether bytes or the end came. A buffer that is full reads as the end.
    fn receive(&mut self) -> Result<bool, Errno> {
        match recv(&self.socket, spare_capacity(&mut self.pending), RecvFlags::DONTWAIT) {
            Ok((count, _)) => self.finished = count == 0,
            Err(Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Writes as much of what is pending as `to` takes.
    fn pass_on(&mut self, decoder: &mut Decoder, to: &Self) -> Result<(), Errno> {
        let write =
            |bytes: &[u8]| send(&to.socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let mut done = 0;
        while done < self.pending.len() {
            match decoder.decode(&self.pending[done..], write) {
                Ok(count) => done += count,
                Err(Errno::AGAIN) => break,
                Err(error) => return Err(error),
            }
        }
        self.pending.drain(..done);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::net::{self, TcpListener, TcpStream};

    use super::*;

    /// A client and an agent's stream, with a relay between them on a thread.
    fn relayed(answer: &impl Serialize) -> (TcpStream, UnixStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (agent, guest) = UnixStream::pair().unwrap();
        let mut connection = Connection::new(Handover {
            client: Fd::new(listener.accept().unwrap().0),
            guest: Fd::new(guest),
            ticket: Fd::new(io::pipe().unwrap().1),
        });
        std::thread::spawn(move || {
            let mut event_loop = EventLoop::new().unwrap();
            loop {
                let mut list = WatchList::default();
                connection.watch(&mut list);
                let ready = event_loop.wait(list).unwrap();
                if !matches!(connection.pump(&ready), Ok(Status::Open)) {
                    return;
                }
            }
        });
        wire::send(&agent, answer).unwrap();
        (client, agent)
    }

    fn chunked() -> (TcpStream, UnixStream) {
        relayed(&(Outcome::Ok(()), Framing::Chunked))
    }

    fn read_all(mut from: impl Read) -> Result<Vec<u8>, ErrorKind> {
        let mut bytes = Vec::new();
        from.read_to_end(&mut bytes).map_err(|error| error.kind())?;
        Ok(bytes)
    }

    #[test]
    fn a_raw_stream_that_closes_without_finishing_resets_the_client() {
        let (client, mut agent) = relayed(&Outcome::Ok(()));
        agent.write_all(b"whole").unwrap();
        agent.shutdown(net::Shutdown::Write).unwrap();
        assert_eq!(read_all(client).unwrap(), b"whole");

        let (client, mut agent) = relayed(&Outcome::Ok(()));
        agent.write_all(b"part").unwrap();
        drop(agent);
        assert_eq!(read_all(client), Err(ErrorKind::ConnectionReset));
    }

    #[test]
    fn a_chunked_stream_without_its_end_resets_even_a_client_that_has_half_closed() {
        for (sent, expected) in [
            (&b"\x04\0\0\0data\0\0\0\0"[..], Ok(b"data".to_vec())),
            (b"\x04\0\0\0data", Err(ErrorKind::ConnectionReset)),
        ] {
            let (client, mut agent) = chunked();
            client.shutdown(net::Shutdown::Write).unwrap();
            assert_eq!(read_all(&agent).unwrap(), [0; 4]);
            agent.write_all(sent).unwrap();
            drop(agent);
            assert_eq!(read_all(client), expected);
        }
    }

    #[test]
    fn the_agent_gets_no_end_from_a_client_that_resets() {
        let (mut client, mut agent) = chunked();
        client.write_all(b"part").unwrap();
        let mut chunk = [0; 8];
        agent.read_exact(&mut chunk).unwrap();
        assert_eq!(&chunk, b"\x04\0\0\0part");
        sockopt::set_socket_linger(client, Some(Duration::ZERO)).unwrap();
        assert_eq!(read_all(agent).unwrap(), b"");
    }

    #[test]
    fn a_port_where_nothing_listens_is_closed() {
        let (client, _agent) = relayed(&Outcome::Err("refused".into()));
        assert_eq!(read_all(client).unwrap(), b"");
    }
}
