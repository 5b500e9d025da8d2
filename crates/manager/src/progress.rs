//! How a caller hears of steps that take long.

use std::sync::Arc;

type Listener = dyn Fn(Option<&str>) + Send + Sync;

/// Is told what Ramet is busy with, and `None` when that is over. The default tells nobody.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Listener>>);

impl Progress {
    /// Reports to `listener`.
    pub fn new(listener: impl Fn(Option<&str>) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// The step lasts until the returned value is dropped.
    pub fn step(&self, what: &str) -> impl Drop + use<'_> {
        self.tell(Some(what));
        Step(self)
    }

    pub(crate) fn tell(&self, what: Option<&str>) {
        self.0.iter().for_each(|listener| listener(what));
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
