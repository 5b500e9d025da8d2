//! What VMs are made from: an image's layers, and what it says about commands.

use std::io::Read;

use ramet_protocol::control::Defaults;
use ramet_snapshot::PAGE;

use crate::local::{DISK_SIZES, Linux};
use crate::{Error, ErrorKind, Ramet, Result};

const GIB: u64 = 1 << 30;
const SPARE_DISK: u64 = 8 * GIB;

pub struct Image {
    pub name: String,
    /// Changes whenever its contents do.
    pub digest: String,
    /// About how much room it takes once it is unpacked.
    bytes: u64,
    defaults: Defaults,
    stock: ramet_guest::Stock,
}

impl Ramet {
    pub(crate) fn image(&self, name: &str) -> Result<Image> {
        if name != "builtin" {
            let advice = "`builtin` is the only image, and `ramet snapshot ls` lists snapshots";
            let message = format_args!("there is no snapshot or image named {name:?}; {advice}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let stock = self.stock()?;
        let defaults = Defaults { cmd: vec!["sh".into()], ..Default::default() };
        Ok(Image { name: name.into(), digest: stock.id().into(), bytes: 0, defaults, stock })
    }
}

impl Image {
    /// Gives `apply` each layer in turn, as a tar stream.
    pub fn for_each_layer(&self, mut apply: impl FnMut(&mut dyn Read) -> Result<()>) -> Result<()> {
        apply(&mut &self.stock.builtin_layer().map_err(Error::failed)?[..])
    }

    pub fn disk_pages(&self, size: Option<u64>) -> Result<u64> {
        let size = size.unwrap_or(self.bytes.next_multiple_of(GIB) + SPARE_DISK);
        if !DISK_SIZES.contains(&size) {
            return Err(Error::invalid("--disk must be from 16 MiB to 4 TiB"));
        }
        Ok(size / PAGE)
    }

    pub fn linux(&self, disk_pages: u64) -> Linux {
        let (image, defaults) = (self.name.clone(), self.defaults.clone());
        Linux { image, defaults, disk_pages, protocol: ramet_protocol::VERSION }
    }
}
