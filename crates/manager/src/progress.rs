//! How a caller hears of steps that take long.

use std::io::Read;
use std::sync::Arc;

type Listener = dyn Fn(Option<&str>) + Send + Sync;
type Meter = dyn Fn(u64, u64) + Send + Sync;

/// Is told what Ramet is busy with, and `None` when that is over. The default tells nobody.
#[derive(Clone, Default)]
pub struct Progress {
    listener: Option<Arc<Listener>>,
    meter: Option<Arc<Meter>>,
}

impl Progress {
    /// Reports to `listener`.
    pub fn new(listener: impl Fn(Option<&str>) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Arc::new(listener)), meter: None }
    }

    /// Also tells `meter` how many bytes a step has moved, and of how many.
    pub fn with_meter(self, meter: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { meter: Some(Arc::new(meter)), ..self }
    }

    pub(crate) fn advance(&self, done: u64, total: u64) {
        if let Some(meter) = &self.meter {
            meter(done, total);
        }
    }

    /// Reports what is read from `input`.
    pub(crate) fn meter(&self, input: impl Read, total: u64) -> impl Read {
        let mut done = 0;
        ramet_image::ProgressReader(input, move |count| {
            done += count;
            self.advance(done, total);
        })
    }

    /// The step lasts until the returned value is dropped.
    pub fn step(&self, what: &str) -> impl Drop + use<'_> {
        self.tell(Some(what));
        Step(self)
    }

    fn tell(&self, what: Option<&str>) {
        if let Some(listener) = &self.listener {
            listener(what);
        }
    }
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

struct Step<'a>(&'a Progress);

impl Drop for Step<'_> {
    fn drop(&mut self) {
        self.0.tell(None);
    }
}
