//! The version that the processes on either side of the emulated host's boundary tell each other
//! before anything else.
//!
//! A program that uses Ramet as a library may be older or newer than the `ramet` binary that it
//! finds, and their messages have no field names by which a difference would show.

use std::io::{self, Read, Write};

use ramet_protocol::wire;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version(pub u32);

#[derive(Debug, thiserror::Error)]
#[error(
    "this program speaks version {ours} of the emulated host's protocol, and the other side speaks \
     version {theirs}; use the `ramet` binary of the same release as the program that calls it"
)]
pub struct VersionMismatch {
    ours: u32,
    theirs: u32,
}

impl Version {
    /// Raise it with any change to the supervisor's messages, or to the calls of `ramet __service`.
    pub const CURRENT: Self = Self(2);
    /// The first release, which sends no version.
    pub(crate) const FIRST: Self = Self(1);

    /// Tells the other side our version.
    pub fn send(to: impl Write) -> io::Result<()> {
        wire::send(to, &Self::CURRENT)
    }

    /// Reads the other side's version, and fails unless it is ours.
    pub fn expect(from: impl Read) -> io::Result<()> {
        wire::receive::<Self>(from)?.check().map_err(io::Error::other)
    }

    pub(crate) fn check(self) -> Result<(), VersionMismatch> {
        if self == Self::CURRENT {
            Ok(())
        } else {
            Err(VersionMismatch { ours: Self::CURRENT.0, theirs: self.0 })
        }
    }
}
