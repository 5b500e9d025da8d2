//! How a TCP connection's bytes cross a stream, so that its far end can tell an end from a cut.
//!
//! The Unix sockets on the way cannot carry a reset: a VM that dies, or a client that aborts, looks
//! like an orderly close. A chunked stream therefore marks its own end.

use serde::{Deserialize, Serialize};

const HEADER: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framing {
    /// The bytes as they are.
    Raw,
    /// Chunks that each follow their 32-bit length. An empty chunk is the end.
    Chunked,
}

impl Framing {
    /// How many bytes [`Self::encode`] adds.
    pub fn overhead(self) -> usize {
        match self {
            Self::Raw => 0,
            Self::Chunked => HEADER,
        }
    }

    /// Frames what one read returned. As for a read, no bytes mean the end.
    pub fn encode(self, bytes: &mut Vec<u8>) {
        if self == Self::Chunked {
            let length = u32::try_from(bytes.len()).expect("a read is far shorter than 4 GiB");
            bytes.splice(..0, length.to_le_bytes());
        }
    }
}

/// Finds the data in a stream that arrives in pieces of any size.
#[derive(Debug)]
pub enum Decoder {
    Raw,
    /// Holds as much of a chunk's length as has arrived.
    InHeader(Vec<u8>),
    /// Holds how many bytes of the chunk are still to come.
    InChunk(usize),
    Ended,
}

impl Decoder {
    pub fn new(framing: Framing) -> Self {
        match framing {
            Framing::Raw => Self::Raw,
            Framing::Chunked => Self::InHeader(Vec::new()),
        }
    }

    /// Offers `write` the data at the front of `input`, if that is not framing. Returns how much of
    /// `input` has been dealt with, which is more than nothing unless `write` took nothing.
    pub fn decode<E>(
        &mut self,
        input: &[u8],
        write: impl FnOnce(&[u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        match self {
            Self::Raw => write(input),
            Self::InHeader(header) => {
                let count = input.len().min(HEADER - header.len());
                header.extend_from_slice(&input[..count]);
                if let Some(&length) = header.first_chunk() {
                    *self = match u32::from_le_bytes(length) {
                        0 => Self::Ended,
                        length => Self::InChunk(length as usize),
                    };
                }
                Ok(count)
            }
            Self::InChunk(left) => {
                let count = write(&input[..input.len().min(*left)])?;
                *left -= count;
                if *left == 0 {
                    *self = Self::InHeader(Vec::new());
                }
                Ok(count)
            }
            Self::Ended => Ok(input.len()),
        }
    }

    /// Whether the stream was cut, if its input ends here. Of a raw one, this cannot tell.
    pub fn expects_more(&self) -> bool {
        matches!(self, Self::InHeader(_) | Self::InChunk(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_survives_any_pieces_and_only_the_whole_stream_has_ended() {
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<u8> = (0..5000).map(|_| random.u8(..2)).collect();
        let mut encoded = Vec::new();
        for read in data.chunks(300).chain([&[][..]]) {
            let mut chunk = read.to_vec();
            Framing::Chunked.encode(&mut chunk);
            encoded.extend(chunk);
        }

        let mut decoder = Decoder::new(Framing::Chunked);
        let mut decoded = Vec::new();
        let mut rest = &encoded[..];
        while !rest.is_empty() {
            assert!(decoder.expects_more());
            let piece = &rest[..random.usize(1..=rest.len().min(7))];
            let used = decoder.decode(piece, |bytes| {
                let count = random.usize(..=bytes.len());
                decoded.extend_from_slice(&bytes[..count]);
                Ok::<_, ()>(count)
            });
            rest = &rest[used.unwrap()..];
        }
        assert!(!decoder.expects_more());
        assert!(decoded == data);
    }
}
