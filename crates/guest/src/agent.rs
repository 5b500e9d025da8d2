//! The guest's agent, which `build.rs` compiles into this crate as a static program.

pub static BINARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
/// The BLAKE3 hash of [`BINARY`], in hex.
pub const DIGEST: &str = env!("AGENT_DIGEST");
