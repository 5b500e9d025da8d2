//! Timers, registers and the console, across snapshots.

use crate::common::{Console, Home, eventually, scaled, stdout};

/// Waits until every vCPU has slept and woken again.
fn assert_ticking(console: &mut Console) {
    let before = console.ticks().unwrap();
    eventually("every timer fires", || {
        console.ticks().unwrap().iter().zip(&before).all(|(now, then)| *now > then + 1)
    });
}

#[test]
fn timers_and_vector_registers_survive_generations_of_snapshots() {
    let home = Home::native();
    let (mut vm, mut console) = home.boot_probe("--memory 64M --cpus 3");
    console.watch_sse(9).unwrap();
    console.timers(3_000_000).unwrap();
    for _ in 0..scaled(25, 300) {
        let fork = home.start_one(&format!("fork {vm}"));
        assert_ticking(&mut console);
        (console, vm) = (fork.console(), fork);
    }
    assert_ticking(&mut console);
    let status = console.status().unwrap();
    assert!(
        status.sse_checks > 0 && (status.sse_errors, status.tsc_reversals) == (0, 0),
        "{status:?}"
    );
}

#[test]
fn all_32_vcpus_come_back() {
    let home = Home::native();
    let snapshot = home.boot_probe("--memory 64M --cpus 32").0.save();
    let mut clone = home.attach(&format!("run {snapshot}"));
    assert_eq!(clone.info().unwrap().cpus, 32);
    clone.fill(0..4096, 3).unwrap();
    assert_eq!(clone.check(0..4096, 3).unwrap(), 0);
}

#[test]
fn output_goes_on_after_a_snapshot_in_the_middle_of_it() {
    let home = Home::native();
    let (vm, mut console) = home.boot_probe("--memory 64M");
    console.count().unwrap();
    let mut last = console.next_count().unwrap();
    for _ in 0..scaled(3, 100) {
        let mut clone = Console::spawn(&mut home.command(&format!("run {}", vm.save())));
        // The first line is the tail of one that the snapshot cut.
        let [_, first, second] = [(); 3].map(|()| clone.next_count().unwrap());
        assert_eq!(second, first + 1);
        while last < second {
            last += 1;
            assert_eq!(console.next_count().unwrap(), last, "the source loses nothing");
        }
    }
}

#[test]
fn pausing_a_vm_as_it_starts_never_fails() {
    let home = Home::native();
    let snapshot = home.boot_probe("--memory 64M --cpus 4").0.save().parse().unwrap();
    let api = home.api();
    for _ in 0..scaled(20, 500) {
        let vm = api.clone_snapshot(&snapshot, ramet_manager::Clones::Count(1), Default::default());
        let vm = vm.unwrap().remove(0).name;
        api.pause(&vm).and_then(|()| api.resume(&vm)).unwrap();
        ramet_probe::Probe::new(api.console(&vm).unwrap()).ping().unwrap();
        api.remove(&vm, true).unwrap();
    }
}

/// Sets the SVM bit in the CPUID leaves of an uncompressed archive, and mends the state's checksum.
fn offer_nested_virtualization(archive: &mut [u8]) {
    /// Leaf 0x8000_0001 as a variable-length integer, then its subleaf and flags.
    const LEAF: &[u8] = b"\x81\x80\x80\x80\x08\0\0";
    const SVM: u8 = 1 << 2;
    let find = |bytes: &[u8], wanted: &[u8]| {
        bytes.windows(wanted.len()).position(|window| window == wanted).unwrap()
    };
    let state = find(archive, b"RAMETSTA");
    let (header, body) = archive[state..].split_at_mut(20);
    let length = u32::from_le_bytes(header[12..16].try_into().unwrap());
    let body = &mut body[..length as usize];

    let mut at = find(body, LEAF) + LEAF.len();
    for _eax_and_ebx in 0..2 {
        at += body[at..].iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
    }
    body[at] |= SVM;
    header[16..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
}

#[test]
fn an_edited_archive_cannot_turn_on_nested_virtualization() {
    let home = Home::native();
    let snapshot = home.boot_probe("--memory 64M").0.save();
    let path = home.path.join("edited.ramet");
    stdout(home.command(&format!("snapshot export {snapshot}")).arg(&path));
    let mut archive = zstd::decode_all(&std::fs::read(&path).unwrap()[..]).unwrap();
    offer_nested_virtualization(&mut archive);
    std::fs::write(&path, zstd::encode_all(&archive[..], 1).unwrap()).unwrap();

    // Either step may be the one that refuses.
    let mut output = home.command("snapshot import edited").arg(&path).output().unwrap();
    if output.status.success() {
        output = home.command("clone edited").output().unwrap();
    }
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("CPUID.0x80000001.0:ECX bit 2"), "{said}");
    assert!(home.names("ls").is_empty());
}
