//! Where everything is on the board. Snapshots depend on all of it, so nothing here may move.

use std::ops::Range;

pub const START_INFO: u32 = 0x6000;
pub const MODULE_LIST: u64 = 0x6040;
pub const MEMORY_MAP: u64 = 0x7000;
pub const COMMAND_LINE: Range<u64> = 0x2_0000..0x2_0800;
/// The part of the first MiB that is not the guest's to use.
pub const FIRMWARE: Range<u64> = 0x9_fc00..0x10_0000;
pub const GENERATION_ID: u32 = 0xc_f000;
/// How many steps RAM has grown by, for the ACPI methods to read.
pub const GROWTH: u32 = GENERATION_ID + 16;
pub const ACPI_TABLES: u32 = 0xd_0000;
/// Where a guest that scans for the root pointer finds it.
pub const RSDP: u64 = 0xf_f000;

pub const VIRTIO: u32 = 0xd000_0000;
pub const VIRTIO_STRIDE: u32 = 0x1000;
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;

pub const COM1: u16 = 0x3f8;
pub const SLEEP_PORT: u16 = 0x600;
/// The keyboard controller's, which small guests know without ACPI.
pub const RESET_PORT: u16 = 0x64;
pub const RESET_VALUE: u8 = 0xfe;
pub const SLEEP_TYPE_OFF: u8 = 5;

pub const COM1_PIN: u8 = 4;
pub const EVENT_PIN: u8 = 5;
pub const FIRST_VIRTIO_PIN: u8 = 6;
