//! The version of a kernel, as `uname -r` prints it.

use std::fmt;

/// Such as `6.12.57+deb13-cloud-amd64`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release(pub String);

impl Release {
    /// Reads it from the banner in an unpacked kernel.
    pub fn of(kernel: &[u8]) -> Option<Self> {
        const BANNER: &[u8] = b"Linux version ";
        const MAX_LENGTH: usize = 64;
        memchr::memmem::find_iter(kernel, BANNER).find_map(|start| {
            let rest = kernel[start + BANNER.len()..].iter().take(MAX_LENGTH);
            let text: String = rest
                .take_while(|byte| byte.is_ascii_graphic())
                .map(|&byte| char::from(byte))
                .collect();
            text.starts_with(|first: char| first.is_ascii_digit()).then_some(Self(text))
        })
    }

    /// Its numbers, by which releases are ordered.
    pub fn numbers(&self) -> Vec<u32> {
        let version =
            self.0.split('-').take_while(|part| part.starts_with(|c: char| c.is_ascii_digit()));
        let parts = version.flat_map(|part| part.split(|c: char| !c.is_ascii_digit()));
        parts.filter_map(|part| part.parse().ok()).collect()
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.numbers() > other.numbers()
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_banner_gives_the_release_and_its_format_string_does_not() {
        let kernel = b"\0Linux version %s (\0Linux version 6.8.0-60-generic (builder) #63\0";
        assert_eq!(Release::of(kernel), Some(Release("6.8.0-60-generic".into())));
        assert_eq!(Release::of(b"Linux version "), None);
    }

    #[test]
    fn releases_are_ordered_by_number() {
        let ordered = [
            "6.1.0-9-cloud-amd64",
            "6.1.0-48-cloud-amd64",
            "6.8.0-60-generic",
            "6.12.9+deb12-cloud-amd64",
        ];
        for pair in ordered.map(|text| Release(text.into())).windows(2) {
            assert!(
                pair[1].is_newer_than(&pair[0]) && !pair[0].is_newer_than(&pair[1]),
                "{pair:?}"
            );
        }
    }
}
