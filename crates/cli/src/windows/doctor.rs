//! `ramet doctor` on Windows.

use anyhow::Result;
use ramet_bare::whp::Whp;
use ramet_bare::whp::lazy::Registration;

use super::{demo, guest};
use crate::output;

const GUEST_MEMORY: u64 = 64 << 20;

pub fn run() -> Result<()> {
    let rows = match ramet_bare::system_hypervisor() {
        Ok(whp) => {
            let guest = match clone_a_guest(&whp) {
                Ok(()) => "yes\ta test guest booted, was saved, and ran in clones".into(),
                Err(error) => format!("NO\t{error}"),
            };
            ["yes\tthe Windows Hypervisor Platform is running".into(), guest]
        }
        Err(error) => [format!("NO\t{error}"), "NO\tit needs the hypervisor".into()],
    };
    let rows = ["hypervisor", "guest"].iter().zip(rows).map(|(name, row)| format!("{name}\t{row}"));
    output::table("ON WINDOWS\tOK\tDETAIL", rows)?;
    output::line("Linux guests need Linux or WSL2.")
}

fn clone_a_guest(whp: &Whp) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let snapshot = guest::boot_and_save(whp, GUEST_MEMORY, &folder.path().join("snapshot"))?;
    demo::run_clones(&snapshot, Registration::Lazy).map(drop)
}
