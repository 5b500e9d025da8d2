//! The formats that kernels and their modules are compressed in.

use std::io::{self, Read};

const LZ4_LEGACY: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
const LZ4_BLOCK: usize = 8 << 20;
const XZ_MEMORY_KIB: u32 = 256 << 10;

/// Decompresses the first stream of `bytes`, and ignores what follows. None if the format is unknown.
pub fn decompress(bytes: &[u8], max_size: usize) -> Option<io::Result<Vec<u8>>> {
    let result = match bytes {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => zstd::Decoder::with_buffer(bytes)
            .and_then(|decoder| read_past(decoder.single_frame(), max_size)),
        [0x1f, 0x8b, ..] => read_past(flate2::bufread::GzDecoder::new(bytes), max_size),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            read_past(lzma_rust2::XzReader::new_mem_limit(bytes, false, XZ_MEMORY_KIB), max_size)
        }
        _ => lz4_legacy(bytes.strip_prefix(&LZ4_LEGACY)?, max_size),
    };
    if result.as_ref().is_ok_and(|plain| plain.len() > max_size) {
        return Some(Err(io::Error::other(format!("it unpacks to over {max_size} bytes"))));
    }
    Some(result)
}

/// Reads at most one byte more than `max_size`.
fn read_past(from: impl Read, max_size: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    from.take(max_size as u64 + 1).read_to_end(&mut plain)?;
    Ok(plain)
}

/// The format has no end mark. A kernel's ends with its unpacked size, where a length would be.
fn lz4_legacy(mut rest: &[u8], max_size: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    while let Some((length, blocks @ [_, ..])) = rest.split_first_chunk()
        && plain.len() <= max_size
    {
        let split = blocks.split_at_checked(u32::from_le_bytes(*length) as usize);
        let (block, after) = split.ok_or(io::ErrorKind::UnexpectedEof)?;
        let start = plain.len();
        plain.resize(start + LZ4_BLOCK, 0);
        let count = lz4_flex::block::decompress_into(block, &mut plain[start..]);
        plain.truncate(start + count.map_err(io::Error::other)?);
        rest = after;
    }
    Ok(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_unpacks_within_its_bound_whatever_trails_it() {
        let plain = b"ramet ".repeat(1000);
        let mut gzip = Vec::new();
        flate2::read::GzEncoder::new(&plain[..], Default::default())
            .read_to_end(&mut gzip)
            .unwrap();
        let block = lz4_flex::block::compress(&plain);
        let length = u32::try_from(block.len()).unwrap().to_le_bytes();
        let lz4 = [&LZ4_LEGACY[..], &length, &block].concat();
        for mut packed in [zstd::encode_all(&plain[..], 1).unwrap(), gzip, lz4] {
            assert!(decompress(&packed[..packed.len() / 2], 6000).unwrap().is_err());
            packed.extend(6000_u32.to_le_bytes());
            assert_eq!(decompress(&packed, 6000).unwrap().unwrap(), plain);
            assert!(decompress(&packed, 5999).unwrap().is_err());
        }
    }
}
