//! Holds the manual to the command line.

use std::path::Path;

use clap::Parser;

#[test]
fn every_command_in_the_manual_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let pages = root.join("docs").read_dir().unwrap().map(|page| page.unwrap().path());
    let mut count = 0;
    for page in pages.chain([root.join("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        let code = text.split("```").skip(1).step_by(2).flat_map(str::lines);
        for line in code.map(|line| line.trim_start_matches("$ ")) {
            if line.starts_with("ramet ") {
                let words = shlex::Shlex::new(line).take_while(|word| word != "|");
                let refusal = crate::Cli::try_parse_from(words).err();
                assert!(refusal.is_none(), "{}: {line}: {refusal:?}", page.display());
                count += 1;
            }
        }
    }
    assert!(count > 30, "only {count} commands were found");
}
