//! Loads a kernel by the PVH boot protocol (Xen's `start_info.h`).

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use object::LittleEndian as LE;
use object::ReadCache;
use object::elf::{FileHeader64, NoteType, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use ramet_memory::Ram;
use ramet_snapshot::PAGE;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{Immutable, IntoBytes};

use super::map;
use crate::error::{Error, Result};

const NOTE_ENTRY: NoteType = NoteType(18);
const PIECE: usize = 64 << 10;
const USABLE: u64 = 1;
const RESERVED: u64 = 2;

/// What to boot.
#[derive(Clone, Copy, Debug)]
pub struct Boot<'a> {
    /// A 64-bit ELF file with a PVH entry note.
    pub kernel: &'a File,
    pub initrd: Option<&'a [u8]>,
    pub cmdline: &'a str,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct StartInfo {
    magic: u32,
    version: u32,
    flags: u32,
    modules: u32,
    module_list: u64,
    command_line: u64,
    rsdp: u64,
    memory_map: u64,
    memory_map_entries: u64,
}

fn bad(why: impl Into<String>) -> Error {
    Error::Kernel(why.into())
}

/// Puts all that the kernel needs into `ram`, and returns its entry point.
pub fn load(ram: &Ram, boot: Boot) -> Result<u32> {
    let spans = ram.layout().spans();
    let low = spans.iter().map(|span| span.addresses());
    let low_end = low.fold(0, |end, span| if span.start == end { span.end } else { end });
    let (entry, kernel_end) = load_elf(ram, boot.kernel, map::FIRMWARE.end..low_end)?;

    if let Some(initrd) = boot.initrd {
        let size = initrd.len() as u64;
        let address =
            low_end.checked_sub(size.next_multiple_of(PAGE)).filter(|at| *at >= kernel_end);
        let address =
            address.ok_or_else(|| bad("its initrd does not fit; give the VM more memory"))?;
        write(ram, address, initrd);
        write(ram, map::MODULE_LIST, [address, size, 0, 0].as_bytes());
    }

    let room = map::COMMAND_LINE.end - map::COMMAND_LINE.start;
    if boot.cmdline.len() as u64 >= room || boot.cmdline.contains('\0') {
        return Err(bad(format!("the command line must be under {room} bytes, with no NUL")));
    }
    write(ram, map::COMMAND_LINE.start, boot.cmdline.as_bytes());

    let usable = spans.iter().map(|span| span.addresses());
    let usable = usable.map(|span| (span.start.max(map::FIRMWARE.end)..span.end, USABLE));
    let entries =
        [(0..map::FIRMWARE.start, USABLE), (map::FIRMWARE, RESERVED)].into_iter().chain(usable);
    let entries: Vec<_> = entries.map(|(at, kind)| [at.start, at.end - at.start, kind]).collect();
    write(ram, map::MEMORY_MAP, entries.as_bytes());

    let info = StartInfo {
        magic: 0x336e_c578,
        version: 1,
        flags: 0,
        modules: boot.initrd.is_some().into(),
        module_list: map::MODULE_LIST,
        command_line: map::COMMAND_LINE.start,
        rsdp: map::RSDP,
        memory_map: map::MEMORY_MAP,
        memory_map_entries: entries.len() as u64,
    };
    write(ram, map::START_INFO.into(), info.as_bytes());
    Ok(entry)
}

/// Returns the entry point, and the end of the highest segment.
fn load_elf(ram: &Ram, mut file: &File, room: Range<u64>) -> Result<(u32, u64)> {
    let elf = &ReadCache::new(file);
    let header = FileHeader64::<LE>::parse(elf).map_err(|_| bad("it is not a 64-bit ELF file"))?;
    let cut_short = || bad("the file is cut short; copy or download it again");
    let mut entry = None;
    let mut end = room.start;
    for segment in header.program_headers(LE, elf).map_err(|_| cut_short())? {
        if let Some(mut notes) = segment.notes(LE, elf).map_err(|_| cut_short())? {
            while let Ok(Some(note)) = notes.next() {
                if note.name() == b"Xen" && note.n_type(LE) == NOTE_ENTRY {
                    entry = note.desc().first_chunk().copied().map(u32::from_le_bytes);
                }
            }
        }
        if segment.p_type(LE) == PT_LOAD && segment.p_memsz(LE) > 0 {
            let (start, (offset, size)) = (segment.p_paddr(LE), segment.file_range(LE));
            if start < room.start {
                return Err(bad("it loads below 1 MiB, where the board keeps its tables"));
            }
            end = end.max(start.saturating_add(segment.p_memsz(LE).max(size)));
            if end > room.end {
                return Err(bad(format!(
                    "it needs {} MiB; give the VM more memory",
                    end.div_ceil(1 << 20)
                )));
            }
            // In pieces, since a copy of all of it would double the memory that a boot takes.
            file.seek(SeekFrom::Start(offset)).map_err(|_| cut_short())?;
            // On the stack, it would cost faults in every caller that this is inlined into.
            let mut buffer = vec![0; PIECE];
            for at in (0..size).step_by(PIECE) {
                let piece = &mut buffer[..usize::try_from(size - at).unwrap_or(PIECE).min(PIECE)];
                file.read_exact(piece).map_err(|_| cut_short())?;
                write(ram, start + at, piece);
            }
        }
    }
    Ok((entry.ok_or_else(|| bad("it has no PVH entry point; build it with CONFIG_PVH=y"))?, end))
}

/// For addresses that are known to be RAM.
pub fn write(ram: &Ram, address: u64, bytes: &[u8]) {
    ram.guest().write_slice(bytes, GuestAddress(address)).expect("the range is RAM");
}
