//! Messages between Ramet's own processes: over a Unix socket, and with descriptors in them.
//!
//! Processes of two builds can meet, since a VMM outlives an upgrade, and a Rust program starts
//! whichever binary it finds. So each message starts with a version, which is checked first.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::wire;

/// Changes with any message between the manager, the spawner, a VMM and its helpers.
pub const VERSION: u32 = 2;
/// Marks the first word of a message as a version. Version 1 sent none, and starts with a length.
const VERSION_MARK: u32 = 1 << 31;

const MAX_DESCRIPTORS: usize = 64;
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
    send_as(VERSION, socket, message)
}

/// Reads one message, and no byte past it.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    receive_as(VERSION, socket)
}

/// For a process of an earlier version, and a message that this version encodes the same way.
pub fn send_as(version: u32, socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    if version > 1 {
        bytes.extend((VERSION_MARK | version).to_le_bytes());
    }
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

/// The counterpart of [`send_as`].
pub fn receive_as<T: DeserializeOwned>(version: u32, socket: &UnixStream) -> io::Result<T> {
    let message = receive_first_word(socket).and_then(|word| {
        let found = if word & VERSION_MARK == 0 { 1 } else { word & !VERSION_MARK };
        match found {
            _ if found != version => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "the other Ramet process speaks version {found}, and this one {version}; \
                     use the `ramet` binary of this release"
                ),
            )),
            1 => wire::receive(word.to_le_bytes().chain(socket)),
            _ => wire::receive(socket),
        }
    });
    IN_TRANSIT.take();
    message
}

/// A message's descriptors arrive with its first bytes.
fn receive_first_word(mut socket: &UnixStream) -> io::Result<u32> {
    let mut word = [0; size_of::<u32>()];
    let mut space: Space = [MaybeUninit::uninit(); _];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(&mut word)];
    let receive = || rustix::net::recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC);
    let count = retry_on_intr(receive)?.bytes;
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(fds) = part {
            IN_TRANSIT.with_borrow_mut(|all| all.extend(fds.map(Fd::new)));
        }
    }
    socket.read_exact(&mut word[count..])?;
    Ok(u32::from_le_bytes(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_another_version_is_refused_by_name() {
        for version in [1, VERSION + 1] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            send_as(version, &theirs, &"first").unwrap();
            assert_eq!(receive_as::<String>(version, &ours).unwrap(), "first");
            send_as(version, &theirs, &"second").unwrap();
            let refusal = receive::<String>(&ours).unwrap_err().to_string();
            assert!(refusal.contains(&format!("speaks version {version}")), "{refusal}");
        }
    }
}
