//! Small changes to a sound file, which reach further into its parser than noise does.

use arbitrary::Arbitrary;

#[derive(Arbitrary)]
pub enum Edit<'a> {
    Byte { at: u16, value: u8 },
    Word { at: u16, value: u64 },
    Splice { at: u16, removed: u8, inserted: &'a [u8] },
    Cut { at: u16 },
}

impl Edit<'_> {
    pub fn apply(&self, file: &mut Vec<u8>) {
        let mut splice = |at: u16, removed: usize, inserted: &[u8]| {
            let start = usize::from(at) % (file.len() + 1);
            let end = file.len().min(start.saturating_add(removed));
            file.splice(start..end, inserted.iter().copied());
        };
        match *self {
            Self::Byte { at, value } => splice(at, 1, &[value]),
            Self::Word { at, value } => splice(at, 8, &value.to_le_bytes()),
            Self::Splice { at, removed, inserted } => splice(at, removed.into(), inserted),
            Self::Cut { at } => splice(at, usize::MAX, &[]),
        }
    }
}

pub fn edited(mut file: Vec<u8>, input: &[u8]) -> Vec<u8> {
    crate::steps::<Edit>(input).for_each(|edit| edit.apply(&mut file));
    file
}

/// The body of a state file, with the header that a hostile author would make to match.
pub fn sealed(body: &[u8]) -> Vec<u8> {
    let header = [1, u32::try_from(body.len()).unwrap(), crc32fast::hash(body)];
    [b"RAMETSTA", header.map(u32::to_le_bytes).as_flattened(), body].concat()
}

/// The reverse of [`sealed`].
pub fn unsealed(state: &[u8]) -> Vec<u8> {
    state[20..].to_vec()
}
