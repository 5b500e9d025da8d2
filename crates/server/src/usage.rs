//! The recent samples of what one sandbox has used.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use ramet_protocol::files::Usage;
use tokio::sync::Mutex;

/// An hour of work.
const MAX_SAMPLES: usize = 720;

pub type Samples = VecDeque<(Timestamp, Usage)>;

#[derive(Default)]
pub struct History {
    /// Oldest first. Held while one is taken.
    pub samples: Mutex<Samples>,
    busy: Busy,
}

/// Keeps a sandbox sampled for as long as it is held.
#[derive(Clone, Default)]
pub struct Busy(Arc<()>);

impl History {
    pub fn busy(&self) -> Busy {
        self.busy.clone()
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.busy.0) > 1
    }
}

/// Keeps one sample for each second, so that a client that polls does not push out the past.
pub fn add(samples: &mut Samples, time: Timestamp, usage: Usage) {
    samples.retain(|(old, _)| old.as_second() != time.as_second());
    samples.insert(samples.partition_point(|(old, _)| *old < time), (time, usage));
    samples.drain(..samples.len().saturating_sub(MAX_SAMPLES));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_samples_are_kept_in_order_and_one_for_each_second() {
        let usage = Usage {
            cpu_percent: 0,
            memory_total: 0,
            memory_used: 0,
            memory_cache: 0,
            disk_total: 0,
            disk_used: 0,
        };
        let mut samples = Samples::new();
        for second in (0..998).chain([999, 998, 999]) {
            add(&mut samples, Timestamp::from_second(second).unwrap(), usage);
        }
        assert!(samples.iter().map(|(time, _)| time.as_second()).eq(280..1000));
    }
}
