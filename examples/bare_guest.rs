//! Boots a kernel of your own, saves it once it has printed a line, and asks a clone one question.
//!
//! `cargo run -p ramet-bare --example bare_guest -- KERNEL NEW_FOLDER QUESTION`
//!
//! The kernel is an ELF file with a PVH entry point, and talks on COM1. It runs on Linux and Windows.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use ramet_bare::{BareVm, Boot, Layout, Snapshot};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kernel, folder, question] = &arguments[..] else {
        return Err("the arguments are KERNEL NEW_FOLDER QUESTION".into());
    };
    print!("{}", ask_a_clone(&File::open(kernel)?, folder.as_ref(), question)?);
    Ok(())
}

pub fn ask_a_clone(kernel: &File, folder: &Path, question: &str) -> Result<String, Box<dyn Error>> {
    let hypervisor = ramet_bare::system_hypervisor()?;
    #[cfg(windows)]
    let hypervisor = {
        use ramet_bare::whp::lazy::{Options, Registration};
        hypervisor.with_options(Options { registration: Registration::Lazy, ..Options::default() })
    };

    let boot = Boot { kernel, initrd: None, cmdline: "" };
    let mut original = BareVm::boot(&hypervisor, Layout::plain(128 << 20), 1, boot)?;
    BufReader::new(&mut original).read_line(&mut String::new())?;
    original.save(folder)?;
    // Windows runs one VM at a time in a process.
    drop(original);

    let mut clone = BareVm::restore(&hypervisor, &Snapshot::open(folder)?, None)?;
    writeln!(clone, "{question}")?;
    let mut answer = String::new();
    BufReader::new(clone).read_line(&mut answer)?;
    Ok(answer)
}
