//! Builds the agent as a static binary for the guest, for the library to embed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// A fixed address spares each start the relocations, and the pages that they would dirty.
const FLAGS: &str = "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static";

fn main() {
    let variable = |name| PathBuf::from(env::var_os(name).expect("cargo sets this variable"));
    let (out, workspace) = (variable("OUT_DIR"), variable("CARGO_MANIFEST_DIR").join("../.."));
    for input in ["crates/agent", "crates/files", "crates/protocol", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }

    let folder = target_folder(&out);
    let mut cargo = Command::new(variable("CARGO"));
    cargo
        .current_dir(&workspace)
        .args(["build", "--package=ramet-agent", "--profile=agent", "--target", TARGET])
        .env("CARGO_TARGET_DIR", &folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        // This outranks every other source of flags, which are meant for the host's binary.
        .env("CARGO_ENCODED_RUSTFLAGS", FLAGS)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let output = cargo.output().expect("cargo runs");
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "the agent did not build:\n{messages}");

    let agent =
        fs::read(folder.join(TARGET).join("agent/ramet-agent")).expect("the agent is built");
    println!("cargo::rustc-env=AGENT_DIGEST={}", blake3::hash(&agent).to_hex());
    fs::write(out.join("agent"), agent).expect("OUT_DIR is writable");
}

/// One folder for all outer profiles: beside them, if `out` is `PROFILE/build/PACKAGE/out`.
fn target_folder(out: &Path) -> PathBuf {
    let build = out.ancestors().nth(2).filter(|folder| folder.ends_with("build"));
    build.and_then(|build| build.ancestors().nth(2)).unwrap_or(out).join("guest-agent")
}
