//! The caller's end of a call into the emulated host.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ramet_emulator::{Emulator, Version};
use ramet_protocol::service::Service;
use ramet_protocol::wire;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use super::service::Settings;
use super::{Call, Request};
use crate::error::Context;
use crate::{Config, Error, Progress, Result};

const LOST: &str = "hear from the emulated host";

#[derive(Debug)]
pub struct Remote {
    config: Config,
    progress: Progress,
}

impl Remote {
    pub fn new(config: Config, progress: Progress) -> Self {
        Self { config, progress }
    }

    pub fn folder(config: &Config) -> PathBuf {
        config.home.join("emulated")
    }

    /// A stream to the agent of the emulated host itself.
    pub fn connect(&self, service: &Service) -> Result<UnixStream> {
        let (config, folder) = (&self.config, Self::folder(&self.config));
        let stock = crate::boot::stock(config, &self.progress)?;
        let starting = Emulator::status_in(&folder).is_ok_and(|status| status.is_none());
        let _step = starting.then(|| self.progress.step("starting the emulated host"));
        let binary = crate::binary::pin(&config.binary)
            .cannot(format_args!("find {}", config.binary.display()))?;
        let mut settings = ramet_emulator::Config::new(folder, stock, binary);
        settings.extra_files.clone_from(&config.emulated_files);
        settings.cpus = config.emulated_cpus.into();
        settings.memory = config.emulated_memory_mib.saturating_mul(1 << 20);
        Emulator::new(settings).connect(service).map_err(Error::failed)
    }

    pub(super) fn dial<T: DeserializeOwned>(&self, request: Request) -> Result<(T, UnixStream)> {
        let stream = self.send(request)?;
        Ok((answer(&stream)?, stream))
    }

    pub(super) fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        answer(&self.send(Request::Call(Box::new(call)))?)
    }

    pub(super) fn upload<T: DeserializeOwned>(
        &self,
        call: Call,
        input: &mut dyn Read,
    ) -> Result<T> {
        let mut stream = self.send(Request::Call(Box::new(call)))?;
        // Whether it was our input or their end that failed, the answer says what came of it.
        _ = std::io::copy(input, &mut stream);
        _ = stream.shutdown(Shutdown::Write);
        answer(&stream)
    }

    pub(super) fn download(&self, call: Call, output: &mut dyn Write) -> Result<()> {
        let stream = self.send(Request::Call(Box::new(call)))?;
        while let Some(chunk) = wire::receive::<Option<ByteBuf>>(&stream).cannot(LOST)? {
            output.write_all(&chunk).cannot("write the output")?;
        }
        answer(&stream)
    }

    fn send(&self, request: Request) -> Result<UnixStream> {
        let argv = ["/bin/ramet", "__service", "/store"].map(String::from).into();
        let stream = self.connect(&Service::Inetd { argv })?;
        let settings = Settings {
            cpu_fence: self.config.cpu_fence.clone(),
            arm_at_spawn: self.config.arm_at_spawn,
        };
        // The request follows at once, which saves a round trip. A service of another version does
        // not read it, so that is the better reason to give if it cannot be sent.
        let sent = Version::send(&stream).and_then(|()| wire::send(&stream, &(settings, request)));
        Version::expect(&stream).and(sent).cannot("reach the emulated host")?;
        Ok(stream)
    }
}

fn answer<T: DeserializeOwned>(stream: &UnixStream) -> Result<T> {
    wire::receive(stream).cannot(LOST)?
}
