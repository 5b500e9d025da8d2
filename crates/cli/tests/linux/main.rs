//! Linux guests, through the real binary: on hardware KVM, or else in the emulated host.

mod commands;
#[path = "../common/mod.rs"]
mod common;
mod copies;
mod emulated_host;
mod examples;
mod hostile;
mod identity;
mod images;
mod network;
mod power_cut;
mod registry;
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

fn warm_clone() -> Vm<'static> {
    Home::linux().start_one(&format!("clone {}", warm()))
}
