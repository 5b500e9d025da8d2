//! `follow-rtc`: keeps the wall clock with the real-time clock, on a machine that has no kvmclock.
//!
//! The RTC counts whole seconds, so each reading only bounds the time. The clock is moved no further
//! than the nearest bound, which cannot make it worse, however late this process runs.

use std::io;
use std::time::{Duration, SystemTime};

use crate::identity::set_clock;
use crate::support::Context;

const SECOND: Duration = Duration::from_secs(1);
const CLOSE_READINGS: u32 = 50;

pub fn follow_rtc() -> io::Result<()> {
    loop {
        // Readings all through one second find the moment at which it turns.
        for _ in 0..=CLOSE_READINGS {
            correct()?;
            std::thread::sleep(SECOND / CLOSE_READINGS);
        }
        while correct()? < SECOND / 10 {
            std::thread::sleep(SECOND + SECOND / 7);
        }
    }
}

/// Returns how far the clock was moved.
fn correct() -> io::Result<Duration> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let before = now();
    let rtc = std::fs::read_to_string("/sys/class/rtc/rtc0/since_epoch").cannot("read the RTC")?;
    let rtc = Duration::from_secs(rtc.trim().parse().map_err(io::Error::other)?);
    let behind = rtc.saturating_sub(now());
    let ahead = before.saturating_sub(rtc + SECOND);
    if !(behind + ahead).is_zero() {
        set_clock(now() + behind - ahead)?;
    }
    Ok(behind + ahead)
}
