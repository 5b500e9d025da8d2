//! What sandboxes have used. One is sampled when a client asks, and while a client follows a
//! command in it. Sampling the others would keep them from being idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use ramet_protocol::files::Usage;
use tokio::sync::Mutex;

use crate::channel::Guest;
use crate::fleet::Fleet;
use crate::{Result, inside};

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour of work.
const MOST_SAMPLES: usize = 720;

type Samples = VecDeque<(Timestamp, Usage)>;

#[derive(Default)]
pub struct History {
    /// Oldest first. Held while one is taken.
    samples: Mutex<Samples>,
    busy: Busy,
}

/// Keeps a sandbox sampled for as long as it is held.
#[derive(Clone, Default)]
pub struct Busy(Arc<()>);

impl History {
    pub fn busy(&self) -> Busy {
        self.busy.clone()
    }

    fn is_busy(&self) -> bool {
        Arc::strong_count(&self.busy.0) > 1
    }
}

/// All of a sandbox's samples, after taking one that is `fresh`.
pub async fn history(guest: &Guest, fresh: Option<Timestamp>) -> Result<Samples> {
    let mut samples = guest.sandbox.history.samples.lock().await;
    if let Some(now) = fresh {
        add(&mut samples, now, inside::usage(guest).await?);
    }
    Ok(samples.clone())
}

pub async fn sample_busy(fleet: Arc<Fleet>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        for sandbox in fleet.all().into_iter().filter(|sandbox| sandbox.history.is_busy()) {
            let guest = Guest { fleet: fleet.clone(), sandbox };
            tokio::spawn(async move {
                // A guest that is slow to answer one question is not asked more.
                if let Ok(mut samples) = guest.sandbox.history.samples.try_lock()
                    && let Ok(usage) = inside::usage(&guest).await
                {
                    add(&mut samples, Timestamp::now(), usage);
                }
            });
        }
    }
}

/// Keeps one sample for each second, so that a client that polls does not push out the past.
fn add(samples: &mut Samples, time: Timestamp, usage: Usage) {
    samples.retain(|(old, _)| old.as_second() != time.as_second());
    samples.insert(samples.partition_point(|(old, _)| *old < time), (time, usage));
    samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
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
