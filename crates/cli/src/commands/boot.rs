//! `ramet boot`.

use std::path::PathBuf;

use anyhow::Result;
use ramet_manager::{Guest, Name, Ramet};

use crate::feedback;
use crate::flags::{GrantFlags, ShapeFlags};

#[derive(clap::Args)]
pub struct Boot {
    name: Name,
    /// `builtin`, a name in a registry such as python:3.12, or a path
    #[arg(required_unless_present = "bare")]
    image: Option<String>,
    /// Boot any PVH kernel, with COM1 and no agent or disk
    #[arg(long, requires = "kernel", conflicts_with_all = ["image", "disk"])]
    bare: bool,
    /// An ELF file or a bzImage [default: see `ramet kernel ls`]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The initial RAM disk of a bare VM
    #[arg(long, value_name = "FILE", conflicts_with = "image")]
    initrd: Option<PathBuf>,
    /// The kernel command line of a bare VM
    #[arg(long, value_name = "TEXT", conflicts_with = "image")]
    cmdline: Option<String>,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    grants: GrantFlags,
}

impl Boot {
    pub fn run(self, ramet: &Ramet) -> Result<()> {
        let Self { name, image, kernel, initrd, cmdline, shape, grants, .. } = self;
        let guest = match image {
            Some(image) => Guest::Linux { image, kernel },
            None => {
                let kernel = kernel.expect("--bare requires --kernel");
                Guest::Bare { kernel, initrd, cmdline: cmdline.unwrap_or_default() }
            }
        };
        feedback::started(&[ramet.boot(&name, &guest, &shape.into(), grants.into())?])
    }
}
