//! Exit contexts, with their bit fields laid out as in Microsoft's headers.

use windows_sys::Win32::System::Hypervisor::*;

/// The length that every exit gives for its instruction.
pub const INSTRUCTION_LENGTH: u8 = 2;

pub fn plain(reason: WHV_RUN_VP_EXIT_REASON) -> WHV_RUN_VP_EXIT_CONTEXT {
    let mut exit = WHV_RUN_VP_EXIT_CONTEXT { ExitReason: reason, ..Default::default() };
    // The upper half is CR8, which must not be taken for a part of the length.
    exit.VpContext._bitfield = 0x50 | INSTRUCTION_LENGTH;
    exit
}

pub fn memory(gpa: u64, kind: WHV_MEMORY_ACCESS_TYPE, unmapped: bool) -> WHV_RUN_VP_EXIT_CONTEXT {
    const GVA_VALID: u32 = 1 << 3;
    let info = kind.cast_unsigned() | u32::from(unmapped) << 2 | GVA_VALID;
    let mut exit = plain(WHvRunVpExitReasonMemoryAccess);
    exit.Anonymous.MemoryAccess = WHV_MEMORY_ACCESS_CONTEXT {
        AccessInfo: WHV_MEMORY_ACCESS_INFO { AsUINT32: info },
        Gpa: gpa,
        Gva: gpa,
        ..Default::default()
    };
    exit
}

pub fn port(port: u16, write: bool, size: u32, rax: u64) -> WHV_RUN_VP_EXIT_CONTEXT {
    let access = WHV_X64_IO_PORT_ACCESS_CONTEXT { Rax: rax, ..Default::default() };
    port_exit(port, u32::from(write) | size << 1, access)
}

/// `rep outsb` from `address`, or `rep insb` to it.
pub fn string(port: u16, write: bool, address: u64, count: u64) -> WHV_RUN_VP_EXIT_CONTEXT {
    const ONE_BYTE_STRING_REPEATED: u32 = 1 << 1 | 1 << 4 | 1 << 5;
    let access = WHV_X64_IO_PORT_ACCESS_CONTEXT {
        Rsi: address,
        Rdi: address,
        Rcx: count,
        ..Default::default()
    };
    port_exit(port, u32::from(write) | ONE_BYTE_STRING_REPEATED, access)
}

fn port_exit(
    port: u16,
    info: u32,
    mut access: WHV_X64_IO_PORT_ACCESS_CONTEXT,
) -> WHV_RUN_VP_EXIT_CONTEXT {
    (access.PortNumber, access.AccessInfo.AsUINT32) = (port, info);
    let mut exit = plain(WHvRunVpExitReasonX64IoPortAccess);
    exit.Anonymous.IoPortAccess = access;
    exit
}
