//! The release packages, on the systems that people have. `make test-long` builds the packages first.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod debian;
mod qemu_10;

use debian::{Debian, Linux};

#[test]
#[ignore = "boots Debian 13 in QEMU; make test-long runs it"]
fn a_plain_user_in_a_login_session_gets_limits_and_is_told_about_logout() {
    Debian::new().run(
        Linux::V6_12,
        "transparent_hugepage=always",
        include_str!("scripts/login.sh"),
    );
}

#[test]
#[ignore = "boots Debian 13 in QEMU; make test-long runs it"]
fn a_job_with_no_session_runs_uncapped_until_its_user_lingers() {
    Debian::new().run(Linux::V6_12, "transparent_hugepage=never", include_str!("scripts/job.sh"));
}

/// On Linux 6.1, overlayfs cannot make a file without a name.
#[test]
#[ignore = "boots Debian 13 in QEMU; make test-long runs it"]
fn the_container_image_runs_under_docker_with_privileges_and_without() {
    Debian::new().run(
        Linux::V6_1,
        "transparent_hugepage=always",
        include_str!("scripts/docker.sh"),
    );
}

#[test]
#[ignore = "boots Debian 13 in QEMU; make test-long runs it"]
fn snapshots_outlast_an_update_of_the_hosts_kernel_and_templates_outlast_anything() {
    let machine = Debian::new();
    machine.run(
        Linux::V6_1,
        "transparent_hugepage=never",
        include_str!("scripts/before_update.sh"),
    );
    machine.run(Linux::V6_12, "", include_str!("scripts/after_update.sh"));
    machine.run(Linux::V6_12, "clearcpuid=cx16,clwb", include_str!("scripts/lesser_cpu.sh"));
}
