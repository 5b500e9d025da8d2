//! What the handlers of the API work on.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;

use crate::error::{Error, Result};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

pub type Shared = State<Arc<Sandboxes>>;

/// The sandbox that the path names.
pub struct Target {
    pub sandboxes: Arc<Sandboxes>,
    pub sandbox: Arc<Sandbox>,
}

impl FromRequestParts<Arc<Sandboxes>> for Target {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, sandboxes: &Arc<Sandboxes>) -> Result<Self> {
        let id = Path::<String>::from_request_parts(parts, sandboxes).await;
        let sandbox = sandboxes.get(&id.map_err(Error::invalid)?)?;
        Ok(Self { sandboxes: sandboxes.clone(), sandbox })
    }
}

impl Target {
    /// As [`Sandboxes::blocking`].
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sandboxes, &Sandbox) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sandbox = self.sandbox.clone();
        self.sandboxes.blocking(move |sandboxes| work(sandboxes, &sandbox)).await
    }
}
