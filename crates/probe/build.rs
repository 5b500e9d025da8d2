//! Compiles the guest in `guest/` to an ELF file that the library embeds.
//!
//! The guest is freestanding, so the Linux target's `core` serves and no other target is needed.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=guest");
    println!("cargo::rerun-if-changed=shared");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");

    let rustc = env::var_os("RUSTC").expect("cargo sets RUSTC");
    // Under `cargo clippy` the wrapper is clippy itself, which then lints the guest too.
    let mut command = match env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|path| !path.is_empty()) {
        Some(wrapper) => {
            let mut command = Command::new(wrapper);
            command.arg(&rustc);
            command
        }
        None => Command::new(&rustc),
    };
    command
        .args(["guest/main.rs", "--crate-name=probe", "--edition=2024"])
        .args(["--target=x86_64-unknown-linux-gnu", "-Ctarget-feature=+crt-static"])
        .args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=debuginfo"])
        .args(["-Crelocation-model=static", "-Clink-arg=-Tguest/link.ld"])
        .args(linker(rustc.as_ref()))
        .arg("-o")
        .arg(PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("probe.elf"));
    let output = command.output().expect("rustc runs");
    let messages = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "the guest did not compile:\n{messages}");
    for line in messages.lines() {
        println!("cargo::warning={line}");
    }
}

/// Prefers the toolchain's own linker, which makes ELF files on any host.
fn linker(rustc: &Path) -> [&'static str; 2] {
    let output = Command::new(rustc).arg("--print=target-libdir").output().expect("rustc runs");
    let bundled = Path::new(String::from_utf8_lossy(&output.stdout).trim())
        .with_file_name("bin")
        .join(format!("rust-lld{}", env::consts::EXE_SUFFIX));
    if bundled.exists() {
        ["-Clinker=rust-lld", "-Clinker-flavor=ld.lld"]
    } else {
        ["-Clinker=ld", "-Clinker-flavor=ld"]
    }
}
