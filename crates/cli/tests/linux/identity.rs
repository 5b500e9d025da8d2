//! What a clone must not share with its snapshot, and what it must.

use std::collections::BTreeSet;
use std::time::SystemTime;

use crate::common::{Home, scaled};
use crate::{warm, warm_clone};

#[test]
fn each_clone_and_each_rewind_is_someone_new_from_its_first_instruction() {
    let base = warm_clone();
    // The loop's first read after the clone has its name must not match another clone's.
    let script = "old=$(hostname); while [ $(hostname) = $old ]; do usleep 20000; done; \
        head -c 16 /dev/urandom | md5sum | cut -c1-32 > /tmp/r; mv /tmp/r /tmp/random";
    base.home.sh(&format!("exec -d {base}"), script);
    base.sh("mkdir -p /etc/ramet/post-clone.d; cd /etc/ramet/post-clone.d; \
        printf '#!/bin/sh\\necho hooked-$(hostname) > /tmp/hook' > seed; chmod +x seed");
    let (home, snapshot) = (base.home, base.save());
    drop(base);

    let clones = home.start(&format!("clone {snapshot} -n {}", scaled(2, 16)));
    let report = "cat /tmp/hook; hostname; cat /etc/machine-id /proc/sys/kernel/random/boot_id; \
        until cat /tmp/random 2>/dev/null; do usleep 20000; done";
    let mut seen = BTreeSet::new();
    let mut check = |vm: &crate::Vm| {
        let report = vm.sh(report);
        let lines: Vec<_> = report.lines().collect();
        assert_eq!(lines[..2], [&format!("hooked-{vm}"), &vm.name]);
        let generation = vm.inspect()["generation_id"].to_string();
        assert_eq!(lines.len(), 5);
        assert!(
            lines[2..].iter().chain([&&*generation]).all(|id| seen.insert(id.to_string())),
            "{report}"
        );
    };
    clones.iter().for_each(&mut check);
    home.ok(&format!("restore {} {snapshot}", clones[0]));
    assert_eq!(clones[0].inspect()["restore"]["rewound"], true);
    check(&clones[0]);
}

#[test]
fn a_hook_that_fails_fails_the_clone() {
    let base = warm_clone();
    base.sh("mkdir -p /etc/ramet/post-clone.d; cd /etc/ramet/post-clone.d; printf '#!/bin/sh\\nexit 1' > bad; chmod +x bad");
    base.home.refuses(&format!("fork {base} --name unhooked"), "post-clone.d/bad");
    assert!(!base.home.names("ls").contains(&"unhooked".into()));
}

#[test]
fn the_wall_clock_is_right_and_monotonic_time_goes_on_where_it_was() {
    let (home, base) = (Home::linux(), warm_clone());
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let uptime = |vm: &crate::Vm| vm.sh("cut -d' ' -f1 /proc/uptime").parse::<f64>().unwrap();
    base.sh("date -s 2001-01-01; dmesg -c");
    let (earliest, snapshot, latest) = (uptime(&base), base.save(), uptime(&base));
    std::thread::sleep(std::time::Duration::from_secs(2));

    let started = now();
    let clone = home.start_one(&format!("clone {snapshot}"));
    let (date, up): (f64, _) = (clone.sh("date +%s").parse().unwrap(), uptime(&clone));
    // The clock is set as the guest resumes, so it may lag by as long as that took.
    let spent = now() - started;
    assert!((started - 2.0..now() + 2.0).contains(&date), "{date} against {started}");
    assert!((earliest..latest + spent + 0.5).contains(&up), "{earliest} {up} {latest} {spent}");
    assert_eq!(clone.sh("dmesg | grep -iE 'lockup|stall|unstable|BUG:|WARNING:'; dmesg | grep -c 'virtual machine fork'"), "1");
}

#[test]
fn a_short_sleep_on_every_vcpu_survives_generations_of_forks() {
    let mut vm = Home::linux().start_one(&format!("clone {}", warm()));
    vm.sh("for cpu in 1 2; do taskset $cpu sh -c \"while :; do read -t 0.05 <>/dev/ptmx; echo >> /dev/shm/$cpu; done\" & done");
    for _ in 0..scaled(2, 100) {
        vm = vm.home.start_one(&format!("fork {vm}"));
    }
    let waited =
        "rm /dev/shm/?; until [ -e /dev/shm/1 -a -e /dev/shm/2 ]; do usleep 50000; done; echo both";
    assert_eq!(vm.home.sh(&format!("exec --timeout 60 {vm}"), waited), "both");
}

#[test]
fn the_baseline_cpu_stays_through_snapshots_and_cold_boots() {
    let home = Home::linux();
    let sizes = "grep 'address sizes' /proc/cpuinfo";
    let base = home.start_one("boot baseline builtin --memory 128M --cpu-model baseline");
    let snapshot = base.save();
    let clone = home.start_one(&format!("clone {snapshot}"));
    home.ok(&format!("stop {clone}"));
    home.ok(&format!("start {clone}"));
    assert_eq!(clone.inspect()["cpu_model"], "baseline");
    assert!(clone.sh(sizes).ends_with("39 bits physical, 48 bits virtual"));
    home.refuses(&format!("run {snapshot} --cpu-model host -- true"), "leave out --cpu-model");
    home.refuses("boot other builtin --cpu-model skylake", "is not host or baseline");
}
