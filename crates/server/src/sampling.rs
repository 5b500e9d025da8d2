//! Asks guests what they have used. One is sampled when a client asks, and while a client follows a
//! command in it. Sampling the others would keep them from being idle.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::envd;
use crate::error::Result;
use crate::guest::{Guest, Purpose};
use crate::sandboxes::Sandboxes;
use crate::usage::{Samples, add};

const INTERVAL: Duration = Duration::from_secs(5);

/// All of a sandbox's samples, after taking one that is `fresh`.
pub async fn history(guest: &Guest, fresh: Option<Timestamp>) -> Result<Samples> {
    let mut samples = guest.sandbox.history.samples.lock().await;
    if let Some(now) = fresh {
        add(&mut samples, now, envd::usage(guest).await?);
    }
    Ok(samples.clone())
}

pub async fn sample_busy(sandboxes: Arc<Sandboxes>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        for sandbox in sandboxes.all().into_iter().filter(|sandbox| sandbox.history.is_busy()) {
            let guest =
                Guest { sandboxes: sandboxes.clone(), sandbox, purpose: Purpose::Monitoring };
            tokio::spawn(async move {
                // A guest that is slow to answer one question is not asked more.
                if let Ok(mut samples) = guest.sandbox.history.samples.try_lock()
                    && let Ok(usage) = envd::usage(&guest).await
                {
                    add(&mut samples, Timestamp::now(), usage);
                }
            });
        }
    }
}
