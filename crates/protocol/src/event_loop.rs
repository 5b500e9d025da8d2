//! Level-triggered readiness from mio, for loops that apply back pressure.
//!
//! mio is edge-triggered: it reports a descriptor once, and expects it to be drained. A loop that
//! stops reading while its peer has no room cannot do that. But registering a descriptor again makes
//! mio report any readiness that still holds. So [`EventLoop::wait`] registers every descriptor
//! again, except those that the previous wait watched in the same way and did not report.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Poll, Token};
/// `IN`, `OUT`, both or neither. mio's own type cannot be empty.
pub use rustix::event::PollFlags as Interest;

/// Events beyond this many are left for the next wait.
const MAX_EVENTS: usize = 256;
/// How soon to try again when the kernel has no memory for a registration.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// A descriptor that one [`EventLoop`] can watch. epoll refuses regular files and `/dev/null`.
#[derive(Debug)]
pub struct Source<T> {
    io: T,
    /// Never reused, unlike the descriptor's number, so a late event cannot reach the wrong source.
    token: Token,
}

impl<T> Source<T> {
    pub fn new(io: T) -> Self {
        static NEXT_TOKEN: AtomicUsize = AtomicUsize::new(0);
        Self { io, token: Token(NEXT_TOKEN.fetch_add(1, Ordering::Relaxed)) }
    }

    pub fn into_inner(self) -> T {
        self.io
    }
}

impl<T> Deref for Source<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.io
    }
}

impl<T: AsFd> AsFd for Source<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.io.as_fd()
    }
}

/// What one wait is for.
#[derive(Debug, Default)]
pub struct WatchList<'a> {
    sources: BTreeMap<Token, (BorrowedFd<'a>, Interest)>,
    deadline: Option<Instant>,
}

impl<'a> WatchList<'a> {
    /// A hang-up is reported whatever the interest.
    pub fn watch(&mut self, source: &'a Source<impl AsFd>, interest: Interest) {
        let (_, wanted) = self.sources.entry(source.token).or_insert((source.as_fd(), interest));
        *wanted |= interest;
    }

    /// Ends the wait by `deadline` at the latest.
    pub fn until(&mut self, deadline: Instant) {
        self.deadline = Some(self.deadline.map_or(deadline, |other| other.min(deadline)));
    }
}

#[derive(Debug)]
pub struct EventLoop {
    poll: Poll,
    events: Events,
    /// The sources that mio is sure to report once they are ready, with their interest.
    armed: BTreeMap<Token, Interest>,
}

impl EventLoop {
    pub fn new() -> io::Result<Self> {
        let events = Events::with_capacity(MAX_EVENTS);
        Ok(Self { poll: Poll::new()?, events, armed: BTreeMap::new() })
    }

    /// Waits until something on `list` is ready. It may also return early, with nothing.
    pub fn wait(&mut self, mut list: WatchList) -> io::Result<Ready> {
        let armed_before = std::mem::take(&mut self.armed);
        for (token, (fd, interest)) in std::mem::take(&mut list.sources) {
            if armed_before.get(&token) != Some(&interest) {
                match self.register(fd, token, interest) {
                    Err(error) if is_out_of_memory(&error) => {
                        list.until(Instant::now() + RETRY_INTERVAL);
                        continue;
                    }
                    other => other?,
                }
            }
            self.armed.insert(token, interest);
        }

        let timeout = list.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Ready::default()),
            other => other?,
        }

        let mut ready = Ready::default();
        for event in &self.events {
            // A source stays registered while it is off the list, and its events are ignored.
            let Some(&interest) = self.armed.get(&event.token()) else { continue };
            let readiness = readiness_of(event) & (interest | Interest::HUP);
            if !readiness.is_empty() {
                self.armed.remove(&event.token());
                ready.0.insert(event.token(), readiness);
            }
        }
        Ok(ready)
    }

    fn register(&self, fd: BorrowedFd, token: Token, interest: Interest) -> io::Result<()> {
        let interest = match (interest.contains(Interest::IN), interest.contains(Interest::OUT)) {
            (true, true) => mio::Interest::READABLE | mio::Interest::WRITABLE,
            (true, false) => mio::Interest::READABLE,
            (false, true) => mio::Interest::WRITABLE,
            // Only a hang-up is wanted. Urgent data is the rarest thing that mio can be asked for.
            (false, false) => mio::Interest::PRIORITY,
        };
        let registry = self.poll.registry();
        let mut source = SourceFd(&fd.as_raw_fd());
        match registry.reregister(&mut source, token, interest) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                registry.register(&mut source, token, interest)
            }
            other => other,
        }
    }
}

/// epoll says "no space" when the user has reached `fs.epoll.max_user_watches`.
fn is_out_of_memory(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::StorageFull)
}

fn readiness_of(event: &Event) -> Interest {
    let mut readiness = Interest::empty();
    readiness.set(Interest::IN, event.is_readable());
    readiness.set(Interest::OUT, event.is_writable());
    readiness.set(Interest::HUP, event.is_write_closed() || event.is_error());
    readiness
}

/// What one wait found.
#[derive(Debug, Default)]
pub struct Ready(BTreeMap<Token, Interest>);

impl Ready {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a read would return at once, with data or without.
    pub fn readable<T>(&self, source: &Source<T>) -> bool {
        self.has(source.token, Interest::IN | Interest::HUP)
    }

    /// Whether both directions are closed, or there is an error.
    pub fn hung_up<T>(&self, source: &Source<T>) -> bool {
        self.has(source.token, Interest::HUP)
    }

    fn has(&self, token: Token, any_of: Interest) -> bool {
        self.0.get(&token).is_some_and(|readiness| readiness.intersects(any_of))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use rustix::event::{PollFd, Timespec};

    use super::*;

    fn socket_pair() -> (Source<UnixStream>, UnixStream) {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        far.set_nonblocking(true).unwrap();
        (Source::new(near), far)
    }

    fn without_waiting<'a>() -> WatchList<'a> {
        WatchList { deadline: Some(Instant::now()), ..WatchList::default() }
    }

    fn kernel_readiness(socket: &UnixStream, interest: Interest) -> Interest {
        let mut watched = [PollFd::new(socket, interest)];
        rustix::event::poll(&mut watched, Some(&Timespec::default())).unwrap();
        let mut readiness = watched[0].revents();
        if readiness.contains(Interest::ERR) {
            readiness = (readiness - Interest::ERR) | Interest::HUP;
        }
        readiness
    }

    #[test]
    fn every_wait_reports_what_the_poll_system_call_does() {
        let interests =
            [Interest::empty(), Interest::IN, Interest::OUT, Interest::IN | Interest::OUT];
        let mut random = fastrand::Rng::with_seed(1);
        let mut event_loop = EventLoop::new().unwrap();
        let mut pairs: Vec<_> = (0..3).map(|_| (socket_pair(), Some(Interest::IN))).collect();
        let mut buffer = vec![0; 128 << 10];
        for round in 0..5000 {
            let (pair, interest) = &mut pairs[random.usize(..3)];
            let (near, far) = &*pair;
            match random.u8(..20) {
                0..3 => _ = (&*far).write(b"ab"),
                3..6 => _ = (&**near).read(&mut [0]),
                6..9 => _ = (&**near).write(&buffer),
                9..12 => _ = (&*far).read(&mut buffer),
                12..16 => *interest = random.choice(interests),
                16 => *interest = None,
                17 => _ = far.shutdown(Shutdown::Write),
                18 => _ = far.shutdown(Shutdown::Both),
                _ => *pair = socket_pair(),
            }
            let mut list = without_waiting();
            let mut expected = BTreeMap::new();
            for ((near, _), interest) in &pairs {
                let Some(interest) = *interest else { continue };
                list.watch(near, interest);
                expected.insert(near.token, kernel_readiness(near, interest));
            }
            expected.retain(|_, readiness| !readiness.is_empty());
            assert_eq!(event_loop.wait(list).unwrap().0, expected, "round {round}");
        }
    }

    #[test]
    fn a_descriptor_can_move_to_another_source() {
        let mut event_loop = EventLoop::new().unwrap();
        let (mut near, mut far) = socket_pair();
        far.write_all(b"unread").unwrap();
        for _ in 0..2 {
            let mut list = without_waiting();
            list.watch(&near, Interest::IN);
            assert!(event_loop.wait(list).unwrap().readable(&near));
            near = Source::new(near.into_inner());
        }
    }
}
