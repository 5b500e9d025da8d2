//! Linux guests, through the real binary: on hardware KVM, or else in the emulated host.
#![cfg(target_os = "linux")]

mod commands;
#[path = "../common/mod.rs"]
mod common;
mod copies;
mod doctor;
mod emulated_host;
mod examples;
mod helpers;
mod host_disk;
mod hostile;
mod identity;
mod images;
mod kernels;
mod network;
mod power_cut;
mod preloading;
mod registry;
mod released;
mod replaced_binary;
#[path = "../common/rewinding.rs"]
mod rewinding;
mod serve;
mod sharing;
mod storage;
mod terminal;

use std::sync::LazyLock;

use common::{Home, Vm};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

/// A snapshot of `builtin` with two vCPUs, room to grow, and `warm` in `/state`.
fn warm() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let capacity = common::scaled("1G", "16G");
        let line = format!("boot base builtin --cpus 2 --memory 256M --max-memory {capacity}");
        let base = Home::linux().start_one(&line);
        base.sh("echo warm > /state");
        base.save()
    });
    &NAME
}

/// A snapshot of `builtin` that the emulated host has, even if this machine could run it itself.
fn warm_in_emulated_host() -> &'static str {
    static NAME: LazyLock<String> =
        LazyLock::new(|| Home::emulated().start_one("boot base builtin --memory 256M").save());
    if Home::linux().is_emulated() { warm() } else { &NAME }
}

fn warm_clone() -> Vm<'static> {
    Home::linux().start_one(&format!("clone {}", warm()))
}
