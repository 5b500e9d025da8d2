//! Text that a guest supplied.

/// Makes text from a guest safe to show in a terminal: short, and with no control characters.
pub fn printable(text: &str) -> String {
    const MAX_CHARACTERS: usize = 4096;
    let shown = |c: char| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c };
    text.chars().filter(|c| *c != '\r').take(MAX_CHARACTERS).map(shown).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn guest_text_loses_its_terminal_escapes() {
        assert_eq!(super::printable("a\x1b[2J\u{9b}b\r\nc"), "a\u{fffd}[2J\u{fffd}b\nc");
    }
}
