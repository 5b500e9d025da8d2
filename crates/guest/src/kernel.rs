//! Takes the ELF file out of a bzImage, since PVH boot starts from that.

use crate::compression::decompress;
use crate::error::{KernelError, Result};

pub const ELF_MAGIC: &[u8] = b"\x7fELF";
const MAX_UNPACKED_SIZE: usize = 512 << 20;

// Places in the setup header of Linux's x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const MAGIC: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const SECTOR: usize = 512;

/// Returns an ELF file as it is, and unpacks a bzImage.
pub fn unpack_kernel(bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.starts_with(ELF_MAGIC) {
        return Ok(bytes);
    }
    if bytes.get(MAGIC..MAGIC + 4) != Some(b"HdrS") {
        return Err(KernelError::UnknownFormat.into());
    }
    let payload = payload(&bytes).ok_or(KernelError::Truncated)?;
    let elf = decompress(payload, MAX_UNPACKED_SIZE)
        .ok_or(KernelError::UnknownCompression)?
        .map_err(KernelError::Corrupt)?;
    if !elf.starts_with(ELF_MAGIC) {
        return Err(KernelError::NoElfInside.into());
    }
    Ok(elf)
}

fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let sectors = match image[SETUP_SECTORS] {
        0 => 4,
        count => usize::from(count),
    };
    let start = (sectors + 1) * SECTOR + field(PAYLOAD_OFFSET)?;
    let end = start + field(PAYLOAD_LENGTH)?;
    image.get(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    fn bz_image(content: &[u8]) -> Vec<u8> {
        let payload = zstd::encode_all(content, 1).unwrap();
        let mut image = vec![0; 2 * SECTOR];
        image[SETUP_SECTORS] = 1;
        image[MAGIC..][..4].copy_from_slice(b"HdrS");
        image[PAYLOAD_LENGTH] = payload.len().try_into().unwrap();
        [image, payload].concat()
    }

    #[test]
    fn a_bzimage_gives_the_same_as_its_elf_file() {
        let elf = b"\x7fELF and more";
        assert_eq!(unpack_kernel(bz_image(elf)).unwrap(), elf);
        assert_eq!(unpack_kernel(elf.into()).unwrap(), elf);
    }

    #[test]
    fn a_kernel_cut_anywhere_or_holding_something_else_is_refused() {
        let image = bz_image(ELF_MAGIC);
        for bad in (0..image.len()).map(|cut| image[..cut].into()).chain([bz_image(b"text")]) {
            assert!(matches!(unpack_kernel(bad), Err(Error::Kernel(_))));
        }
    }
}
