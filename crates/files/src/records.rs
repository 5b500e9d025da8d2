//! The extension records that come before an entry's header, and override it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use crate::entry::XATTR_PREFIX;
use crate::error::invalid;

/// Keys and values, in the archive's order.
#[derive(Default)]
pub(crate) struct PaxRecords(Vec<(Vec<u8>, Vec<u8>)>);

impl PaxRecords {
    /// Each record is `LENGTH KEY=VALUE\n`, where the length counts the whole record.
    pub fn add_pax(&mut self, mut data: &[u8]) -> Option<()> {
        while !data.is_empty() {
            let space = data.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = data.split_at_checked(number(&data[..space]).ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            self.0.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
            data = rest;
        }
        Some(())
    }

    /// GNU tar gives a long name an entry of its own, and ends it with a NUL.
    pub fn add_gnu_name(&mut self, key: &str, data: &[u8]) {
        let name = data.iter().copied().take_while(|&byte| byte != 0).collect();
        self.0.push((key.into(), name));
    }

    pub fn xattrs(&self) -> Vec<(OsString, Vec<u8>)> {
        let xattrs = self.0.iter().filter_map(|(key, value)| {
            let name = OsStr::from_bytes(key.strip_prefix(XATTR_PREFIX)?);
            Some((name.to_owned(), value.clone()))
        });
        xattrs.collect()
    }

    /// The value of the last record that has `key`.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rfind(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// The values of all records that have one of `keys`.
    pub fn all(&self, keys: &[&str]) -> impl Iterator<Item = &[u8]> {
        let wanted =
            self.0.iter().filter(|(name, _)| keys.iter().any(|key| name == key.as_bytes()));
        wanted.map(|(_, value)| &value[..])
    }
}

pub(crate) fn number<T: FromStr>(text: &[u8]) -> io::Result<T> {
    str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .ok_or_else(|| invalid("a tar extension record holds a bad number"))
}
