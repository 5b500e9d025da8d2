//! Every device under a driver that sets it up properly, and then fills its queues with noise.

use std::sync::Arc;

use ramet_memory::{Layout, Ram};
use ramet_snapshot::{Chain, Sections};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::*;
use crate::{Disk, Ioapic, OverlayLifetime};

fn survives_noise<D: Device>(device: D, pump: impl Fn(&mut D, &mut [Queue]) -> Result<(), Broken>) {
    let ram = Arc::new(Ram::blank(Layout::plain(64 << 20)).unwrap());
    let transport = Transport::new(device, &ram, Ioapic::new(|_| {}).line(5));
    let set = |register, value: u32| transport.write(register, &value.to_le_bytes());
    let mut random = fastrand::Rng::with_seed(3);
    let mut broken = 0;
    let mut served = 0;
    for _ in 0..2000 {
        let queue = random.u32(..u32::try_from(D::QUEUE_SIZES.len()).unwrap());
        let mut word = |likely: u64| if random.u8(..16) == 0 { random.u64(..) } else { likely };
        for index in 0..8 {
            let flags = word(if index == 0 { 1 } else { 2 });
            let length = word(16 << (index % 9));
            let descriptor = [word(0x8000), length & 0xffff_ffff | flags << 32 | word(1) << 48];
            ram.guest().write_obj(descriptor, GuestAddress(0x1000 + 16 * index)).unwrap();
        }
        ram.guest().write_obj([word(1 << 16), word(0)], GuestAddress(0x2000)).unwrap();
        ram.guest().write_obj(0u32, GuestAddress(0x3000)).unwrap();
        ram.guest().write_obj([word(1), word(0)], GuestAddress(0x8000)).unwrap();
        for (register, value) in [
            (VIRTIO_MMIO_STATUS, 0),
            (VIRTIO_MMIO_QUEUE_SEL, queue),
            (VIRTIO_MMIO_QUEUE_NUM, 8),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, 0x1000),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x2000),
            (VIRTIO_MMIO_QUEUE_USED_LOW, 0x3000),
            (VIRTIO_MMIO_QUEUE_READY, 1),
            (random.u32(..0x50) * 4, random.u32(..)),
            (VIRTIO_MMIO_STATUS, 0xf),
            (VIRTIO_MMIO_QUEUE_NOTIFY, queue),
        ] {
            set(register, value);
        }
        transport.drive(&pump);

        let mut status = [0; 4];
        transport.read(VIRTIO_MMIO_STATUS, &mut status);
        broken += u32::from(u32::from_le_bytes(status) & VIRTIO_CONFIG_S_NEEDS_RESET != 0);
        served += u32::from(ram.guest().read_obj::<u16>(GuestAddress(0x3002)).unwrap());
        // Whatever state a guest reaches must also restore.
        let mut saved = Sections::default();
        transport.save(&mut saved);
        transport.load(&saved).unwrap();
    }
    assert!(broken > 0 && served > 0, "{}: {broken} broken, {served} served", D::NAME);
}

#[test]
fn noise_in_a_queue_breaks_only_the_device() {
    let disk = Disk::open(
        Chain::default(),
        tempfile::tempfile().unwrap(),
        16,
        OverlayLifetime::EndsWithVmm,
    )
    .unwrap();
    survives_noise(Block::new(disk, Arc::new(|| {})), |_, _| Ok(()));
    survives_noise(Rng, |_, _| Ok(()));
    survives_noise(Balloon, |_, _| Ok(()));
    survives_noise(Net::new(Arc::new(|| {})), |net, queues| net.pump(queues, None).map(drop));
    survives_noise(Console::new(Arc::new(|| {})), |console, queues| {
        console.send(queues, b"hello")?;
        console.receive(queues).map(drop)
    });
}
