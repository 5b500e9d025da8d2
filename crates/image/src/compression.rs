//! Decompresses by content, since media types and file names are often wrong about it.

use std::io::{self, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;

pub(crate) type Stream<'a> = Box<dyn Read + Send + 'a>;

const GZIP: &[u8] = &[0x1f, 0x8b, 0x08];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

/// A zstd stream may also open with a skippable frame.
fn is_zstd(magic: &[u8]) -> bool {
    magic == ZSTD || matches!(magic, [0x50..=0x5f, 0x2a, 0x4d, 0x18])
}

/// The plain content of `input`, and whether it was compressed.
pub(crate) fn decompress<'a>(mut input: impl Read + Send + 'a) -> io::Result<(Stream<'a>, bool)> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(128 << 10, Cursor::new(magic.clone()).chain(input));
    Ok(if magic.starts_with(GZIP) {
        (Box::new(MultiGzDecoder::new(whole)), true)
    } else if is_zstd(&magic) {
        (Box::new(zstd::Decoder::with_buffer(whole)?), true)
    } else {
        (Box::new(whole), false)
    })
}
