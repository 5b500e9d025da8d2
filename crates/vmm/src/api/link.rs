//! Messages that carry descriptors, over a Unix socket.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ramet_protocol::wire;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MAX_DESCRIPTORS: usize = 48;
type Space = [MaybeUninit<u8>; rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];

thread_local! {
    /// The descriptors of the message that is being encoded or decoded, in order of appearance.
    static IN_TRANSIT: RefCell<VecDeque<Fd>> = const { RefCell::new(VecDeque::new()) };
}

/// A descriptor inside a message.
#[derive(Clone, Debug)]
pub struct Fd(Arc<File>);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(fd.into().into()))
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    /// For the receiver, who is the only holder.
    pub fn take<T: From<OwnedFd>>(self) -> T {
        OwnedFd::from(Arc::into_inner(self.0).expect("a received descriptor is not shared")).into()
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        IN_TRANSIT.with_borrow_mut(|fds| fds.push_back(self.clone()));
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer)?;
        let missing = || serde::de::Error::custom("a descriptor is missing");
        IN_TRANSIT.with_borrow_mut(VecDeque::pop_front).ok_or_else(missing)
    }
}

pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    wire::encode(message, &mut bytes);
    let owned = IN_TRANSIT.take();
    let fds: Vec<_> = owned.iter().map(|fd| fd.0.as_fd()).collect();
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&fds)) {
        return Err(io::Error::other("a message has too many descriptors"));
    }
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let data = [IoSlice::new(rest)];
        let send = || rustix::net::sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL);
        rest = &rest[retry_on_intr(send)?..];
        control.clear();
    }
    Ok(())
}

/// Reads one message, and no byte past it.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    let mut first = [0; wire::PREFIX];
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(&mut first)];
    let receive = || rustix::net::recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC);
    let count = retry_on_intr(receive)?.bytes;
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = part {
            IN_TRANSIT.with_borrow_mut(|all| all.extend(fds.map(Fd::new)));
        }
    }
    let message = wire::receive(first[..count].chain(socket));
    IN_TRANSIT.take();
    message
}
