//! `ramet snapshot`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ramet_manager::{Name, Ramet};

use super::common::{for_each, write_file_or_stdout};
use super::survey;
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Snapshot a VM, which keeps running
    Save {
        vm: Name,
        name: Name,
        /// Take the place of a snapshot with this name. Its clones are not harmed
        #[arg(long)]
        replace: bool,
    },
    /// List snapshots
    Ls(survey::Format),
    /// Describe a snapshot, as JSON
    Inspect { name: Name },
    /// Check every page of snapshots
    Verify {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Remove snapshots. Their clones and children are not harmed
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Write a snapshot as one compressed archive
    Export {
        name: Name,
        /// Where to, or - for stdout
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Store a snapshot in an OCI registry
    Push {
        name: Name,
        /// REGISTRY/REPOSITORY[:TAG]
        reference: String,
    },
    /// Make a snapshot from one in an OCI registry
    Pull {
        name: Name,
        /// REGISTRY/REPOSITORY[:TAG][@DIGEST]
        reference: String,
        /// Take the place of a snapshot with this name
        #[arg(long)]
        replace: bool,
    },
    /// Make a snapshot from an archive
    Import {
        name: Name,
        /// Where from, or - for stdin
        #[arg(default_value = "-")]
        file: PathBuf,
        /// Take the place of a snapshot with this name
        #[arg(long)]
        replace: bool,
    },
}

impl Command {
    pub fn run(self, ramet: &Ramet) -> Result<u8> {
        match self {
            Self::Verify { names } => return for_each(ramet, &names, Ramet::verify_snapshot),
            Self::Rm { names } => return for_each(ramet, &names, Ramet::remove_snapshot),
            Self::Save { vm, name, replace } => output::line(ramet.save(&vm, &name, replace)?.name),
            Self::Ls(format) => survey::snapshots(ramet, format),
            Self::Inspect { name } => output::json(&ramet.inspect_snapshot(&name)?),
            Self::Push { name, reference } => {
                let pushed = ramet.push(&name, &reference)?;
                output::note(format_args!("sent {}", output::size(pushed.sent_bytes)));
                output::line(pushed.reference)
            }
            Self::Pull { name, reference, replace } => {
                output::line(ramet.pull(&reference, &name, replace)?.name)
            }
            Self::Export { name, file } => {
                write_file_or_stdout(&file, |output| ramet.export(&name, output))
            }
            Self::Import { name, file, replace } => {
                let mut input: Box<dyn io::Read> = match file == Path::new("-") {
                    true if io::stdin().is_terminal() => bail!("name the archive, or pipe it in"),
                    true => Box::new(io::stdin()),
                    false => Box::new(
                        std::fs::File::open(&file)
                            .with_context(|| format!("cannot open {}", file.display()))?,
                    ),
                };
                output::line(ramet.import(&name, replace, &mut input)?.name)
            }
        }
        .map(|()| 0)
    }
}
