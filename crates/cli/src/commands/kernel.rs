//! `ramet kernel`.

use std::path::PathBuf;

use anyhow::Result;
use ramet_manager::{KernelInfo, Ramet};

use super::common::write_file_or_stdout;
use super::survey::Format;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the kernels that are cached
    Ls(Format),
    /// Switch to the newest kernel that apt has. Snapshots and running VMs keep theirs
    Update,
    /// Switch to the kernel in a bundle, or in a kernel's .deb packages
    Import {
        /// One bundle; or linux-image, with linux-modules on Ubuntu, and optionally busybox-static
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Write the current kernel as a bundle, for another machine to import
    Export {
        /// A file, or - for stdout
        file: PathBuf,
    },
    /// Switch to a kernel that is cached
    Use {
        #[arg(value_name = "ID|RELEASE")]
        kernel: String,
    },
}

impl Command {
    pub fn run(self, ramet: &Ramet) -> Result<()> {
        match self {
            Self::Ls(format) => return list(ramet, format),
            Self::Export { file } => {
                return write_file_or_stdout(&file, |output| ramet.export_kernel(output));
            }
            Self::Update => {
                if !ramet.update_kernel()? {
                    output::note("apt has no newer kernel");
                }
            }
            Self::Import { files } => ramet.import_kernel(&files)?,
            Self::Use { kernel } => ramet.use_kernel(&kernel)?,
        }
        let mut current = ramet.kernels()?.into_iter().filter(|kernel| kernel.current);
        current.try_for_each(|kernel| output::line(kernel.release))
    }
}

fn list(ramet: &Ramet, format: Format) -> Result<()> {
    format.print(&ramet.kernels()?, "RELEASE\tID\tFROM\tADDED\tCURRENT", |kernel| {
        let KernelInfo { release, id, origin, added, current, .. } = kernel;
        format!("{release}\t{id}\t{origin}\t{added}\t{}", if *current { "yes" } else { "" })
    })
}
