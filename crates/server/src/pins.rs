//! Keeps the snapshots that the server uses, whatever becomes of the names that they came from.
//!
//! A pin is a hidden snapshot that shares the files of another. The server holds one for each
//! template and each sandbox, and removes it once nothing refers to it.

use std::sync::{Arc, Mutex};

use ramet_manager::{ErrorKind, Name, Ramet};

use crate::error::Result;
use crate::sync::{lock, try_lock};

const HOLDER: &str = "serve";

/// The name of a snapshot that stays for as long as any clone of this value lives.
pub type Pin = Arc<Name>;

pub struct Pins {
    ramet: Ramet,
    holder: Name,
    all: Mutex<Vec<Pin>>,
}

impl Pins {
    /// Takes over the pins of earlier servers.
    pub fn open(ramet: &Ramet) -> Result<Self> {
        let holder = HOLDER.parse()?;
        let all = ramet.pins(&holder)?.into_iter().map(Arc::new).collect();
        Ok(Self { ramet: ramet.clone(), holder, all: Mutex::new(all) })
    }

    /// `snapshot` may be a pin already.
    pub fn pin(&self, snapshot: &Name) -> ramet_manager::Result<Pin> {
        let mut all = lock(&self.all);
        let find = |name: &Name| all.iter().find(|pin| ***pin == *name).cloned();
        if let Some(pin) = find(snapshot) {
            return Ok(pin);
        }
        let name = self.ramet.pin_snapshot(snapshot, &self.holder)?;
        if let Some(pin) = find(&name) {
            return Ok(pin);
        }
        let pin = Arc::new(name);
        all.push(pin.clone());
        Ok(pin)
    }

    pub fn all(&self) -> Vec<Pin> {
        lock(&self.all).clone()
    }

    /// Does not block.
    pub fn any_unused(&self) -> bool {
        try_lock(&self.all).is_some_and(|all| all.iter().any(is_unused))
    }

    /// One that cannot be removed is left to the next server.
    pub fn remove_unused(&self) {
        for pin in lock(&self.all).extract_if(.., |pin| is_unused(pin)) {
            if let Err(error) = self.ramet.remove_snapshot(&pin)
                && error.kind() != ErrorKind::NotFound
            {
                tracing::error!(event = "error", snapshot = %pin, %error);
            }
        }
    }
}

fn is_unused(pin: &Pin) -> bool {
    Arc::strong_count(pin) == 1
}
