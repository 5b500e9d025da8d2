//! Stored state: a checksummed header, then sections labelled by kind and version.

use std::cmp::Ordering;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::{Error, Result, damaged};

const MAX_STATE: usize = 16 << 20;
const MAGIC: [u8; 8] = *b"RAMETSTA";
const VERSION: u32 = 1;

/// A type that is stored. Postcard encodes fields by position, so the type is frozen once it has
/// been released: a change takes a new type with the next `VERSION`, whose [`Self::upgrade`] decodes
/// the old type and converts it.
pub trait Section: Serialize + DeserializeOwned {
    const KIND: &'static str;
    const VERSION: u32;

    /// Converts a section that was stored with an earlier version. A first version has none.
    fn upgrade(earlier: EarlierSection) -> Result<Self> {
        Err(earlier.unknown())
    }
}

/// A section whose version is older than the one that was asked for.
#[derive(Debug)]
pub struct EarlierSection<'a>(&'a Entry);

impl EarlierSection<'_> {
    /// Decodes it as `S`, the previous version's type, upgrading it that far if it is older still.
    pub fn decode<S: Section>(self) -> Result<S> {
        self.0.decode()
    }

    fn unknown(&self) -> Error {
        damaged(format!("its {} section has a version that never existed", self.0.kind))
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    length: U32,
    checksum: U32,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
struct Entry {
    kind: String,
    version: u32,
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
}

impl Entry {
    fn decode<S: Section>(&self) -> Result<S> {
        match self.version.cmp(&S::VERSION) {
            Ordering::Less => S::upgrade(EarlierSection(self)),
            Ordering::Equal => match postcard::take_from_bytes(&self.body) {
                Ok((section, [])) => Ok(section),
                _ => Err(damaged(format!("its {} section is malformed", S::KIND))),
            },
            Ordering::Greater => {
                Err(Error::Version { what: S::KIND, found: self.version, known: S::VERSION })
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Sections(Vec<Entry>);

impl Sections {
    /// The most that [`Self::to_bytes`] gives.
    pub const MAX_BYTES: usize = size_of::<Header>() + MAX_STATE;

    /// Adds `section`, in place of any other of its kind.
    pub fn put<S: Section>(&mut self, section: &S) {
        let body = postcard::to_stdvec(section).expect("state is plain data");
        self.0.retain(|entry| entry.kind != S::KIND);
        self.0.push(Entry { kind: S::KIND.into(), version: S::VERSION, body });
    }

    /// The section of this kind, upgraded if it was stored with an earlier version.
    pub fn get<S: Section>(&self) -> Result<S> {
        self.find()?.ok_or_else(|| damaged(format!("it has no {} section", S::KIND)))
    }

    /// Like [`Self::get`], for a kind of section that earlier releases did not store.
    pub fn find<S: Section>(&self) -> Result<Option<S>> {
        self.0.iter().find(|entry| entry.kind == S::KIND).map(Entry::decode).transpose()
    }

    /// The kind and the stored version of each section.
    pub fn versions(&self) -> impl Iterator<Item = (&str, u32)> {
        self.0.iter().map(|entry| (entry.kind.as_str(), entry.version))
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let body = postcard::to_stdvec(self).expect("state is plain data");
        let length = u32::try_from(body.len()).ok().filter(|_| body.len() <= MAX_STATE);
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            length: length.ok_or_else(|| damaged("the state is past the 16 MiB limit"))?.into(),
            checksum: crc32fast::hash(&body).into(),
        };
        Ok([header.as_bytes(), &body].concat())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let parts = Header::ref_from_prefix(bytes).ok().filter(|(header, _)| header.magic == MAGIC);
        let (header, body) = parts.ok_or_else(|| damaged("it is not a Ramet state file"))?;
        if header.version != VERSION {
            let found = header.version.get();
            return Err(Error::Version { what: "the state", found, known: VERSION });
        }
        if body.len() != header.length.get() as usize {
            return Err(damaged("it is not as long as its header says"));
        }
        if header.checksum != crc32fast::hash(body) {
            return Err(damaged("it does not match its checksum"));
        }
        postcard::from_bytes(body).map_err(|_| damaged("its sections are malformed"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Sample<const V: u32>(String);

    impl<const V: u32> Section for Sample<V> {
        const KIND: &'static str = "sample";
        const VERSION: u32 = V;
    }

    fn stored() -> Vec<u8> {
        let mut sections = Sections::default();
        sections.put(&Sample::<2>("kept".into()));
        sections.to_bytes().unwrap()
    }

    #[test]
    fn a_section_opens_only_at_its_own_version() {
        let sections = Sections::from_bytes(&stored()).unwrap();
        assert_eq!(sections.get::<Sample<2>>().unwrap().0, "kept");
        let refusal = sections.get::<Sample<1>>().unwrap_err().to_string();
        assert!(refusal.contains("sample has format version 2"), "{refusal}");
    }

    #[test]
    fn an_earlier_version_is_upgraded() {
        #[derive(serde::Serialize, serde::Deserialize)]
        struct WithCount(String, u32);

        impl Section for WithCount {
            const KIND: &'static str = "sample";
            const VERSION: u32 = 3;

            fn upgrade(earlier: EarlierSection) -> Result<Self> {
                earlier.decode().map(|Sample::<2>(text)| Self(text, 1))
            }
        }

        let WithCount(text, count) = Sections::from_bytes(&stored()).unwrap().get().unwrap();
        assert_eq!((text.as_str(), count), ("kept", 1));
    }

    #[test]
    fn every_changed_or_missing_byte_is_noticed() {
        let good = stored();
        for at in 0..good.len() {
            let mut bad = good.clone();
            bad[at] ^= 0x10;
            assert!(Sections::from_bytes(&bad).is_err(), "byte {at}");
            assert!(Sections::from_bytes(&good[..at]).is_err(), "cut at {at}");
        }
    }
}
