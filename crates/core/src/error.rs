//! The one error type of the API. The parts below it have error types of their own, and convert.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::advice::{Advice, Setting};

/// The result of any call.
pub type Result<T> = std::result::Result<T, Error>;

type Source = dyn std::error::Error + Send + Sync + 'static;

/// What failed, on what, and what to do about it.
///
/// It displays with all of its causes. [`source`](std::error::Error::source) gives the typed cause,
/// for a caller that wants to act on it. An error from the emulated host has only the text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    setting: Option<Setting>,
    message: String,
    advice: Option<Advice>,
    #[serde(skip)]
    source: Option<Arc<Source>>,
}

/// What a caller may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such VM, snapshot or image.
    NotFound,
    /// The name is in use.
    Taken,
    /// An argument is wrong, or past a limit.
    Invalid,
    /// The VM's state does not allow it.
    WrongState,
    /// The host or the guest failed.
    Failed,
}

impl Error {
    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The option that was wrong, if one was. It is the subject of [`Self::message`].
    pub fn setting(&self) -> Option<Setting> {
        self.setting
    }

    /// The text, without the setting in front of it.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What the caller can do about it, where that is not part of the text.
    pub fn advice(&self) -> Option<&Advice> {
        self.advice.as_ref()
    }
}

/// For Ramet's own crates.
#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, setting: None, message: message.to_string(), advice: None, source: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn from_source(kind: ErrorKind, source: impl Into<Box<Source>>) -> Self {
        let source = source.into();
        let error = Self::new(kind, describe(source.as_ref()));
        Self { source: Some(source.into()), ..error }
    }

    /// `rule` reads on from the setting's name, as in "must be even".
    pub fn bad_setting(setting: Setting, rule: impl Display) -> Self {
        Self { setting: Some(setting), ..Self::invalid(rule) }
    }

    /// Returns `value` if it is allowed.
    pub fn check_range(setting: Setting, value: u64, allowed: RangeInclusive<u64>) -> Result<u64> {
        if allowed.contains(&value) {
            return Ok(value);
        }
        let (least, most) = allowed.into_inner();
        Err(Self::bad_setting(setting, format_args!("must be from {least} to {most}, not {value}")))
    }

    pub fn advise(self, advice: Advice) -> Self {
        Self { advice: Some(advice), ..self }
    }

    /// Puts "cannot `action`" in front, and keeps the kind.
    pub fn while_trying_to(self, action: impl Display) -> Self {
        Self { message: format!("cannot {action}: {self}"), setting: None, ..self }
    }

    pub fn append(mut self, more: impl Display) -> Self {
        self.message += &more.to_string();
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(setting) = self.setting {
            write!(f, "{setting} ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// An error with all of its causes, on one line. A cause that its parent has quoted is left out.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Says what was being done when a call failed.
pub trait Context<T> {
    /// Turns any failure into "cannot `action`: cause", of the kind [`ErrorKind::Failed`].
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<Box<Source>>> Context<T> for std::result::Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::from_source(ErrorKind::Failed, cause).while_trying_to(action))
    }
}

/// Turns "not found" into `None`.
pub fn found<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn an_error_reads_whole_and_keeps_its_typed_cause() {
        let cause = io::Error::from(io::ErrorKind::StorageFull);
        let error = Err::<(), _>(cause).cannot("write x").unwrap_err();
        assert_eq!(describe(&error), "cannot write x: no storage space");
        let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(cause.kind(), io::ErrorKind::StorageFull);
    }

    #[test]
    fn a_bad_setting_is_named_without_a_flag() {
        let error = Error::check_range(Setting::CpuWeight, 0, 1..=9).unwrap_err();
        assert_eq!(error.to_string(), "the CPU weight must be from 1 to 9, not 0");
    }
}
