//! Images: what VMs are made from.

mod catalog;
mod source;

pub use catalog::{Catalog, ImageInfo};
pub use source::{Image, image_error, open_registry};
