//! What the tests of the agent and of the host share.

use std::path::Path;

use ramet_guest::{GuestAssets, KernelCache};
use ramet_protocol::service::Exec;

pub fn assets() -> GuestAssets {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
    KernelCache::new(&cache, None, &|_| {}).unwrap().obtain().unwrap()
}

pub fn sh(script: &str) -> Exec {
    Exec { argv: ["sh", "-c", script].map(Into::into).into(), ..Exec::default() }
}
