//! When two hosts' time-stamp counters count as running at the same rate.

/// KVM's own tolerance, in parts per million. A guest's NTP corrects twice as much.
const TOLERANCE_PPM: u64 = 250;

/// Whether a guest that was made at one rate can run unscaled at the host's. The unit is any.
pub fn rates_match(host: u64, guest: u64) -> bool {
    host.abs_diff(guest).saturating_mul(1_000_000) < TOLERANCE_PPM.saturating_mul(host)
}
