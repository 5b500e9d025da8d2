//! Each virtio device, under a driver that sets it up properly and then does as it likes.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use arbitrary::Arbitrary;
use ramet_devices::virtio::*;
use ramet_devices::{Disk, Ioapic, OverlayLifetime};
use ramet_memory::{Layout, Ram};
use ramet_snapshot::{Chain, Sections};
use rustix::fs::MemfdFlags;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use crate::edit::{Edit, sealed, unsealed};

const QUEUE_SIZE: u8 = 8;
/// Each queue has a page: its descriptors, and then these.
const AVAILABLE: u32 = 0x400;
const USED: u32 = 0x800;
const DISK_PAGES: u64 = 64;

#[derive(Arbitrary)]
enum Step<'a> {
    Write {
        register: u8,
        value: u32,
    },
    Read {
        offset: u16,
        width: u8,
    },
    Poke {
        address: u16,
        bytes: &'a [u8],
    },
    Describe {
        queue: u8,
        index: u8,
        address: Number,
        length: Number,
        flags: u8,
        next: u8,
    },
    Offer {
        queue: u8,
        head: u8,
    },
    /// A turn of the VMM's loop, with bytes for the guest.
    Turn(&'a [u8]),
    /// A capture and a restore. With an edit, the snapshot is from a hostile author.
    Restore(Option<Edit<'a>>),
}

/// Most values that mean something are small.
#[derive(Arbitrary)]
enum Number {
    Small(u16),
    Pages(u16),
    Any(u64),
}

impl Number {
    fn get(self) -> u64 {
        match self {
            Self::Small(value) => value.into(),
            Self::Pages(count) => u64::from(count) << 12,
            Self::Any(value) => value,
        }
    }
}

pub fn balloon(input: &[u8]) {
    drive(Balloon, input, |_, _, _| Ok(()));
}

pub fn block(input: &[u8]) {
    let overlay = File::from(rustix::fs::memfd_create("overlay", MemfdFlags::CLOEXEC).unwrap());
    let disk = Disk::open(
        Chain::default(),
        overlay.try_clone().unwrap(),
        DISK_PAGES,
        OverlayLifetime::OutlastsVmm,
    );
    drive(Block::new(disk.unwrap(), Arc::new(|| {})), input, |block, queues, _| {
        block.retry(queues)
    });
    assert!(overlay.metadata().unwrap().len() <= (DISK_PAGES << 12) + 8, "it outgrew its disk");
}

pub fn console(input: &[u8]) {
    drive(Console::new(Arc::new(|| {})), input, |console, queues, bytes| {
        assert!(console.send(queues, bytes)? <= bytes.len());
        assert!(console.receive(queues)?.len() <= 4 << 20, "one turn took too much");
        Ok(())
    });
}

pub fn net(input: &[u8]) {
    let (near, far) = UnixDatagram::pair().unwrap();
    far.set_nonblocking(true).unwrap();
    drive(Net::new(Arc::new(|| {})), input, |net, queues, packet| {
        // A full link drops packets, and an empty one has none.
        _ = if packet.is_empty() { far.recv(&mut []) } else { far.send(packet) };
        net.pump(queues, Some(near.as_fd())).map(drop)
    });
}

pub fn rng(input: &[u8]) {
    drive(Rng, input, |_, _, _| Ok(()));
}

fn drive<D: Device>(
    device: D,
    input: &[u8],
    mut turn: impl FnMut(&mut D, &mut [Queue], &[u8]) -> Result<(), Broken>,
) {
    let ram = Arc::new(Ram::blank(Layout { thp: false, ..Layout::plain(64 << 20) }).unwrap());
    let transport = Transport::new(device, &ram, Ioapic::new(|_| {}).line(5));
    let set = |register, value: u32| transport.write(register, &value.to_le_bytes());
    let at = |queue: u32, offset: u32| GuestAddress((queue << 12 | offset).into());
    let queues = u32::try_from(D::QUEUE_SIZES.len()).unwrap();
    for queue in 0..queues {
        set(VIRTIO_MMIO_QUEUE_SEL, queue);
        set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
        set(VIRTIO_MMIO_QUEUE_DESC_LOW, queue << 12);
        set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, queue << 12 | AVAILABLE);
        set(VIRTIO_MMIO_QUEUE_USED_LOW, queue << 12 | USED);
        set(VIRTIO_MMIO_QUEUE_READY, 1);
    }
    set(VIRTIO_MMIO_STATUS, 0xf);

    let memory = ram.guest();
    for step in crate::steps(input) {
        match step {
            Step::Write { register, value } => set(u32::from(register) * 4, value),
            Step::Read { offset, width } => {
                transport.read(offset.into(), &mut [0; 8][..usize::from(width % 9)]);
            }
            Step::Poke { address, bytes } => {
                memory.write_slice(bytes, GuestAddress(address.into())).unwrap();
            }
            Step::Describe { queue, index, address, length, flags, next } => {
                let rest = length.get() & 0xffff_ffff | u64::from(flags) << 32;
                let descriptor = [address.get(), rest | u64::from(next) << 48];
                let place = at(u32::from(queue) % queues, 16 * u32::from(index % QUEUE_SIZE));
                memory.write_obj(descriptor, place).unwrap();
            }
            Step::Offer { queue, head } => {
                let queue = u32::from(queue) % queues;
                let count: u16 = memory.read_obj(at(queue, AVAILABLE + 2)).unwrap();
                let slot = 4 + 2 * (u32::from(count) % u32::from(QUEUE_SIZE));
                memory.write_obj(u16::from(head), at(queue, AVAILABLE + slot)).unwrap();
                memory.write_obj(count.wrapping_add(1), at(queue, AVAILABLE + 2)).unwrap();
                set(VIRTIO_MMIO_QUEUE_NOTIFY, queue);
            }
            Step::Turn(bytes) => _ = transport.drive(|device, queues| turn(device, queues, bytes)),
            Step::Restore(edit) => {
                let mut saved = Sections::default();
                transport.save(&mut saved);
                let mut body = unsealed(&saved.to_bytes().unwrap());
                edit.iter().for_each(|edit| edit.apply(&mut body));
                let loaded = Sections::from_bytes(&sealed(&body)).and_then(|s| transport.load(&s));
                assert!(loaded.is_ok() || edit.is_some(), "what a guest can reach must restore");
            }
        }
    }
}
