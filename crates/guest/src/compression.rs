//! The formats that kernels, their modules and their packages are compressed in.

use std::io::{self, BufRead, Read};

pub const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const LZ4_LEGACY: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
const LZ4_BLOCK: usize = 8 << 20;
const XZ_MEMORY_KIB: u32 = 256 << 10;

/// Decompresses the first stream of `bytes`, and ignores what follows. None if the format is unknown.
pub fn decompress(bytes: &[u8], max_size: usize) -> Option<io::Result<Vec<u8>>> {
    let result = if [ZSTD, GZIP, XZ].iter().any(|magic| bytes.starts_with(magic)) {
        decoder(bytes).and_then(|plain| read_past(plain, max_size))
    } else {
        lz4_legacy(bytes.strip_prefix(&LZ4_LEGACY)?, max_size)
    };
    if result.as_ref().is_ok_and(|plain| plain.len() > max_size) {
        return Some(Err(io::Error::other(format!("it unpacks to over {max_size} bytes"))));
    }
    Some(result)
}

/// Reads the first stream of `input`, if that is compressed with zstd, gzip or xz, and else all of it.
pub fn decoder<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let start = input.fill_buf()?;
    Ok(if start.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(input)?.single_frame())
    } else if start.starts_with(GZIP) {
        Box::new(flate2::bufread::GzDecoder::new(input))
    } else if start.starts_with(XZ) {
        Box::new(lzma_rust2::XzReader::new_mem_limit(input, false, XZ_MEMORY_KIB))
    } else {
        Box::new(input)
    })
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
