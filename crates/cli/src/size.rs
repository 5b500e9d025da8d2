//! Sizes, as people type them.

use anyhow::{Context, Result};

/// `512M`, `512MB` and `512MiB` all mean the same, as they do to Docker.
pub fn size(text: &str) -> Result<u64> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .context("write a size like 512M or 2GiB")
}
