//! Holds the manual to the command line.

use std::path::{Path, PathBuf};

use clap::Parser;

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

#[test]
fn every_command_in_the_manual_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut pages = pages_under(&root.join("docs"));
    pages.push(root.join("README.md"));
    let mut count = 0;
    for page in pages {
        let text = std::fs::read_to_string(&page).unwrap();
        let code = text.split("```").skip(1).step_by(2).flat_map(str::lines);
        for line in code.map(|line| line.trim_start_matches("$ ")) {
            if line.starts_with("ramet ") {
                let words = shlex::Shlex::new(line).take_while(|word| word != "|");
                let refusal = crate::linux::Cli::try_parse_from(words).err();
                assert!(refusal.is_none(), "{}: {line}: {refusal:?}", page.display());
                count += 1;
            }
        }
    }
    assert!(count > 60, "only {count} commands were found");
}
