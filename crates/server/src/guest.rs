//! The way into one sandbox, for a client that has shown a token for it.

use std::sync::Arc;

use ramet_protocol::printable;
use ramet_protocol::service::{Outcome, Service};

use crate::channel::Channel;
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

#[derive(Clone)]
pub struct Guest {
    pub sandboxes: Arc<Sandboxes>,
    pub sandbox: Arc<Sandbox>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// A client's commands, files and ports, which resume a sandbox that is set to resume on them.
    Traffic,
    Monitoring,
}

impl Guest {
    pub async fn open(&self, service: Service) -> Result<Channel> {
        let sandbox = self.sandbox.clone();
        let request = match self.purpose {
            Purpose::Traffic => Sandboxes::request_or_resume,
            Purpose::Monitoring => Sandboxes::request,
        };
        let stream = self.sandboxes.blocking(move |all| request(all, &sandbox, &service)).await?;
        Channel::new(stream)
    }

    /// For services whose first answer is an [`Outcome`]. `refusal` says what a bad one means.
    pub async fn ask(&self, service: Service, refusal: fn(String) -> Error) -> Result<Channel> {
        let mut channel = self.open(service).await?;
        channel.answer::<Outcome>().await?.map_err(|why| refusal(printable(&why)))?;
        Ok(channel)
    }
}
