//! What only the emulated host offers tests: cgroup v2, two-level paging, users and small disks.

use crate::common::{Home, probe_image, scaled, stdout};

/// Runs a script as root in the emulated host, where `probe` is `/probe.elf`.
fn inside(script: &str) -> String {
    let mut command = Home::emulated().command("host exec -i -- sh -ec");
    command.arg(format!("cat > /probe.$$; chmod 644 /probe.$$; mv /probe.$$ /probe.elf; {script}"));
    stdout(command.stdin(std::fs::File::open(probe_image()).unwrap()))
}

#[test]
fn a_rewind_under_two_level_paging_is_exact() {
    crate::rewinding::episodes(Home::emulated(), scaled(15, 300));
}

#[test]
fn kvm_maps_the_pages_of_a_hint_before_the_guest_touches_them() {
    let mapped: u64 = inside(include_str!("scripts/pre_fault.sh")).parse().unwrap();
    assert!(mapped >= 500, "{mapped}");
}

#[test]
fn on_cgroup_v2_root_gets_every_limit_and_the_quota_comes_after_loading() {
    assert_eq!(
        inside(include_str!("scripts/v2_root.sh")),
        "50000 200000 50000 7 0 343932928 33\nmax 200000 0 7"
    );
}

#[test]
fn on_cgroup_v2_a_plain_user_outside_the_delegated_subtree_gets_in_through_a_spawner() {
    let said = inside(include_str!("scripts/v2_user.sh"));
    let expected = [
        "sudo usermod -aG kvm",
        "/dev/userfaultfd",
        "needs the cpuset controller",
        "capped at 30000 100000",
        "spawners: 1",
    ];
    assert!(expected.iter().all(|part| said.contains(part)), "{said}");
}

#[test]
fn a_save_onto_a_full_disk_publishes_nothing_and_the_vm_runs_on() {
    let said = inside(include_str!("scripts/full_disk.sh"));
    assert!(
        said.contains("No space left") && said.ends_with("published: []\nrunning\nsaved"),
        "{said}"
    );
}

#[test]
fn huge_pages_fall_back_to_copy_and_restore_on_demand() {
    let said = inside(include_str!("scripts/huge_pages.sh"));
    assert!(
        said.contains("vm.nr_hugepages")
            && said.contains("is in huge pages")
            && said.ends_with("ok\nok"),
        "{said}"
    );
}

#[test]
fn a_capture_does_not_push_a_full_vm_past_its_memory_limit() {
    let said = inside(include_str!("scripts/capture_room.sh"));
    assert_eq!(said, "796917760\nsaved\n796917760\nrunning");
}
