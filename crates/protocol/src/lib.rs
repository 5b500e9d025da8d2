//! What the host and the guest agent say to each other.
//!
//! One byte channel joins them. [`mux`] divides it into flow-controlled streams and carries the
//! [`control`] messages of capture and restore. Each stream starts with a [`service`] request.

pub mod control;
pub mod files;
pub mod framing;
#[cfg(target_os = "linux")]
pub mod ipc;
pub mod jobs;
pub mod link;
pub mod mux;
#[cfg(target_os = "linux")]
pub mod poll;
pub mod service;
#[cfg(target_os = "linux")]
pub mod splice;
pub mod wire;

/// A snapshot freezes its agent, so messages are only ever added to, at the end of their enums.
/// This number says which of them an agent knows.
pub const VERSION: u32 = 2;

/// The first version whose agent knows [`control::Control::Flush`].
pub const FLUSH_VERSION: u32 = 2;

/// The name of the virtio-console port that carries the channel.
pub const PORT_NAME: &str = "ramet.agent";

/// Makes text from a guest safe to show in a terminal: short, and with no control characters.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 4096;
    let shown = |c: char| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c };
    text.chars().filter(|c| *c != '\r').take(LONGEST).map(shown).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn guest_text_loses_its_terminal_escapes() {
        assert_eq!(super::printable("a\x1b[2J\u{9b}b\r\nc"), "a\u{fffd}[2J\u{fffd}b\nc");
    }
}
