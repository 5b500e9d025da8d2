//! The tar reader, which takes image layers and whatever a guest answers `cp` with.

use std::io::{self, Read};

use arbitrary::Arbitrary;
use ramet_files::Reader;

use crate::edit::Edit;

#[derive(Arbitrary)]
struct Member<'a> {
    kind: u8,
    edits: Vec<Edit<'a>>,
    content: &'a [u8],
    /// Makes the content one well-formed extension record.
    as_record: bool,
}

pub fn tar(input: &[u8]) {
    let mut archive = Vec::new();
    for Member { kind, edits, content, as_record } in crate::steps(input) {
        let record = [format!("{:05} ", content.len() + 7).as_bytes(), content, b"\n"].concat();
        let content = if as_record { &record } else { content };
        let mut header = tar::Header::new_gnu();
        header.set_path("name").unwrap();
        header.set_entry_type(tar::EntryType::new(kind));
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        [tar::Header::set_uid, tar::Header::set_gid].iter().for_each(|set| set(&mut header, 0));
        let mut block = header.as_bytes().to_vec();
        edits.iter().for_each(|edit| edit.apply(&mut block));
        block.resize(512, 0);
        header.as_mut_bytes().copy_from_slice(&block);
        header.set_cksum();
        archive.extend([header.as_bytes(), content].concat());
        archive.resize(archive.len().next_multiple_of(512), 0);
    }
    let mut reader = Reader::new(&archive[..]);
    while let Ok(Some(_)) = reader.next_entry() {
        _ = io::copy(&mut reader.by_ref().take(1 << 16), &mut io::sink());
    }
}
