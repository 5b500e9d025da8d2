//! `ramet image`.

use anyhow::Result;
use ramet_manager::{ImageInfo, Ramet};

use super::common::for_each;
use super::survey;
use crate::output;

/// `sha256:` and twelve digits.
const SHORT_DIGEST: usize = 19;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fetch what a name stands for now, and get it ready to run
    Pull {
        /// NAME[:TAG][@DIGEST], or the path of an OCI layout, a `docker save` archive or a root file system
        image: String,
    },
    /// List images
    Ls(survey::Format),
    /// Remove images and their templates. VMs and snapshots are not harmed
    Rm {
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
}

impl Command {
    pub fn run(self, ramet: &Ramet) -> Result<u8> {
        match self {
            Self::Rm { images } => {
                return for_each(ramet, &images, |ramet, image| ramet.remove_image(image));
            }
            Self::Pull { image } => output::line(ramet.pull_image(&image)?.name),
            Self::Ls(format) => {
                format.print(&ramet.images()?, "NAME\tDIGEST\tPULLED", |image: &ImageInfo| {
                    match &image.damaged {
                        Some(cause) => format!("{}\t-\tdamaged: {cause}", image.name),
                        None => format!(
                            "{}\t{:.SHORT_DIGEST$}\t{}",
                            image.name, image.digest, image.pulled
                        ),
                    }
                })
            }
        }
        .map(|()| 0)
    }
}
