//! The hardware-reduced ACPI tables that describe the board.

use acpi_tables::aml::{self, EISAName, Name, Path};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use ramet_memory::{GROWTH_STEP, Layout};

use super::map;

const OEM: [u8; 6] = *b"RAMET ";
const TABLE_ID: [u8; 8] = *b"RAMETVM ";
const NO_VGA_NO_RTC: u16 = 1 << 2 | 1 << 5;

/// The tables, to be placed at [`map::ACPI_TABLES`], and the root pointer.
pub fn tables(vcpus: u8, layout: &Layout, virtio_devices: u8) -> (Vec<u8>, Vec<u8>) {
    let mut all = Vec::new();
    let mut place = |table: &dyn Aml| {
        all.resize(all.len().next_multiple_of(8), 0);
        let address = u64::from(map::ACPI_TABLES) + all.len() as u64;
        table.to_aml_bytes(&mut all);
        address
    };

    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE_ID, 1)
        .dsdt_64(place(&dsdt(layout, virtio_devices)))
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.sleep_control_reg = port(map::SLEEP_PORT);
    fadt.sleep_status_reg = port(map::SLEEP_PORT);
    fadt.reset_reg = port(map::RESET_PORT);
    fadt.reset_value = map::RESET_VALUE;
    fadt.iapc_boot_arch = NO_VGA_NO_RTC.into();

    let mut madt = MADT::new(OEM, TABLE_ID, 1, LocalInterruptController::Address(map::LOCAL_APIC));
    for id in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, map::IOAPIC, 0));

    let mut xsdt = XSDT::new(OEM, TABLE_ID, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));
    let root = encode(&[&Rsdp::new(OEM, place(&xsdt))]).0;
    (all, root)
}

/// AML that is already encoded, so that it can outlive the values it was built from.
struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn AmlSink) {
        sink.vec(&self.0);
    }
}

impl FromIterator<Self> for Encoded {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        Self(parts.into_iter().flat_map(|part| part.0).collect())
    }
}

fn encode(terms: &[&dyn Aml]) -> Encoded {
    let mut bytes = Vec::new();
    for term in terms {
        term.to_aml_bytes(&mut bytes);
    }
    Encoded(bytes)
}

fn device(name: &str, hardware_id: &dyn Aml, unique_id: u64, rest: &[&dyn Aml]) -> Encoded {
    let ids =
        encode(&[&Name::new("_HID".into(), hardware_id), &Name::new("_UID".into(), &unique_id)]);
    encode(&[&aml::Device::new(name.into(), [&[&ids as &dyn Aml], rest].concat())])
}

fn resources(list: &[&dyn Aml]) -> Name {
    Name::new("_CRS".into(), &aml::ResourceTemplate::new(list.to_vec()))
}

fn edge(pin: u8) -> aml::Interrupt {
    aml::Interrupt::new(true, true, false, false, pin.into())
}

fn dsdt(layout: &Layout, virtio_devices: u8) -> Sdt {
    let ports = aml::IO::new(map::COM1, map::COM1, 1, 8);
    let com1 = device(
        "COM1",
        &EISAName::new("PNP0501"),
        0,
        &[&resources(&[&ports, &edge(map::COM1_PIN)])],
    );
    let virtio = (0..virtio_devices).map(|index| {
        let base = map::VIRTIO + u32::from(index) * map::VIRTIO_STRIDE;
        let registers = aml::Memory32Fixed::new(true, base, map::VIRTIO_STRIDE);
        let resources = resources(&[&registers, &edge(map::FIRST_VIRTIO_PIN + index)]);
        device(&format!("VIO{index}"), &"LNRO0005", index.into(), &[&resources])
    });
    let generation = device(
        "VGEN",
        &"VMGENCTR",
        0,
        &[
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &aml::Package::new(vec![&map::GENERATION_ID, &0u32])),
        ],
    );
    let (memory, announce_memory) = growth(layout);
    let announce_generation = encode(&[&aml::Notify::new(&Path::new("VGEN"), &0x80u8)]);
    let on_event =
        aml::Method::new("_EVT".into(), 1, true, vec![&announce_generation, &announce_memory]);
    let events = device("GED0", &"ACPI0013", 0, &[&resources(&[&edge(map::EVENT_PIN)]), &on_event]);

    let virtio = virtio.collect::<Encoded>();
    let bus = aml::Scope::new("\\_SB_".into(), vec![&com1, &virtio, &generation, &memory, &events]);
    let off = Name::new("_S5_".into(), &aml::Package::new(vec![&map::SLEEP_TYPE_OFF]));
    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE_ID, 1);
    table.append_slice(&encode(&[&bus, &off]).0);
    table
}

/// A memory device for each step that RAM can still grow by, and the code that announces new ones.
/// `PLUG` is the number of steps that are there, and `SEEN` of those that have been announced.
fn growth(layout: &Layout) -> (Encoded, Encoded) {
    let plugged = Path::new("PLUG");
    let seen = Path::new("SEEN");
    let present = layout.added / GROWTH_STEP;
    let steps = || (0u64..).zip(layout.growth_steps()).filter(|(step, _)| *step >= present);
    let name = |step: u64| format!("M{step:03X}");

    let devices = steps().map(|(step, range)| {
        let cache = aml::AddressSpaceCacheable::Cacheable;
        let range = aml::AddressSpace::new_memory(cache, true, range.start, range.end - 1, None);
        let status = encode(&[
            &aml::If::new(&aml::GreaterThan::new(&plugged, &step), vec![&aml::Return::new(&0xfu8)]),
            &aml::Return::new(&aml::ZERO),
        ]);
        let status = aml::Method::new("_STA".into(), 0, false, vec![&status]);
        device(&name(step), &EISAName::new("PNP0C80"), step, &[&resources(&[&range]), &status])
    });
    let declarations = encode(&[
        &aml::OpRegion::new("GROW".into(), aml::OpRegionSpace::SystemMemory, &map::GROWTH, &4u8),
        &aml::Field::new(
            "GROW".into(),
            aml::FieldAccessType::DWord,
            aml::FieldLockRule::NoLock,
            aml::FieldUpdateRule::Preserve,
            vec![aml::FieldEntry::Named(*b"PLUG", 32)],
        ),
        &Name::new("SEEN".into(), &present),
        &devices.collect::<Encoded>(),
    ]);
    if steps().next().is_none() {
        return (encode(&[]), encode(&[]));
    }

    let announcements = steps().map(|(step, _)| {
        let notify = encode(&[&aml::Notify::new(&Path::new(&name(step)), &aml::ONE)]);
        let if_new = encode(&[&aml::If::new(&aml::LessEqual::new(&seen, &step), vec![&notify])]);
        encode(&[&aml::If::new(&aml::GreaterThan::new(&plugged, &step), vec![&if_new])])
    });
    let body = encode(&[&announcements.collect::<Encoded>(), &aml::Store::new(&seen, &plugged)]);
    (declarations, encode(&[&aml::If::new(&aml::GreaterThan::new(&plugged, &seen), vec![&body])]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_tables_fit_their_place() {
        let layout = Layout { capacity: 64 << 30, ..Layout::plain(128 << 20) };
        let end = u64::from(map::ACPI_TABLES) + tables(32, &layout, 5).0.len() as u64;
        assert!(end <= map::RSDP, "{end:#x}");
    }
}
