//! Commands and terminals. They are the agent's jobs, so the server keeps nothing about them.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ramet_protocol::jobs::{Fed, Job};
use ramet_protocol::service::{Event, Exec, Exit, Service, TerminalSize};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::caller::Caller;
use super::connect::{self, Incoming, MessageStream};
use crate::channel::Channel;
use crate::error::{Error, Result};
use crate::extract::{Json, NothingElse, header};
use crate::guest::Guest;
use crate::usage::Busy;

/// SDKs run everything through the first, and some images have only the second.
const SHELLS: [&str; 2] = ["/bin/bash", "/bin/sh"];

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

/// What the agent keeps with a job, and gives back in lists.
#[derive(Default, Serialize, Deserialize)]
struct Label {
    config: Config,
    tag: Option<String>,
    terminal: bool,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
pub struct ProcessRequest<T> {
    process: Selector,
    #[serde(flatten)]
    details: T,
}

#[derive(Deserialize)]
pub struct WithInput {
    input: Input,
}

#[derive(Deserialize)]
pub struct WithTerminal {
    pty: Terminal,
}

#[derive(Deserialize)]
pub struct WithSignal {
    signal: Signal,
}

#[derive(Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill = 9,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate = 15,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Streamed {
    Start(ProcessRequest<NothingElse>),
    Data(WithInput),
    Keepalive {},
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

pub async fn start(
    Caller { guest, user }: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let Start { process: config, pty, tag, stdin, .. } = Incoming::only(body).await?;
    // As at E2B, the call's time-out is the command's.
    let timeout = header(&headers, "connect-timeout-ms").map(str::parse).transpose();
    let timeout = timeout.map_err(|_| Error::invalid("Connect-Timeout-Ms must be a number"))?;
    let record = guest.sandbox.record();
    let env = record.spec.template.env.iter().chain(&config.envs);
    let mut exec = Box::new(Exec {
        argv: [&config.cmd].into_iter().chain(&config.args).map(Into::into).collect(),
        env: env.map(|(key, value)| (key.into(), value.into())).collect(),
        workdir: config.cwd.as_ref().map(Into::into),
        terminal: pty.map(Into::into),
        timeout: timeout.filter(|millis| *millis > 0).map(Duration::from_millis),
        user,
        ..Exec::default()
    });
    let terminal = exec.terminal.is_some();
    let stdin = terminal || stdin != Some(false);
    let label = json!(Label { config, tag, terminal }).to_string();
    loop {
        let job = Job::Start { exec: exec.clone(), stdin, label: label.clone() };
        match attach(&guest, job, terminal).await? {
            Ok(response) => return Ok(response),
            Err(Exit::NotFound(_)) if exec.argv[0] == SHELLS[0] => exec.argv[0] = SHELLS[1].into(),
            Err(exit) => return Err(Error::invalid(exit.message().unwrap_or_default())),
        }
    }
}

pub async fn follow(Caller { guest, .. }: Caller, body: Body) -> Result<Response> {
    let request: ProcessRequest<NothingElse> = Incoming::only(body).await?;
    let (pid, label) = request.process.find(&guest).await?;
    attach(&guest, Job::Follow { pid }, label.terminal).await?.map_err(|_| no_such(pid))
}

/// Streams a job's events, or says why it never started.
async fn attach(
    guest: &Guest,
    job: Job,
    terminal: bool,
) -> Result<std::result::Result<Response, Exit>> {
    let mut channel = guest.open(Service::Job(job)).await?;
    match channel.answer().await? {
        Event::Started { pid } => {
            let first = json!({ "event": { "start": { "pid": pid } } });
            let _busy = guest.sandbox.history.busy();
            Ok(Ok(connect::respond(&first, Events { channel: Some(channel), terminal, _busy })))
        }
        Event::Ended(exit) => Ok(Err(exit)),
        _ => Err(Error::failed("the guest's agent did not say that the command had started")),
    }
}

struct Events {
    channel: Option<Channel>,
    terminal: bool,
    _busy: Busy,
}

impl MessageStream for Events {
    async fn next(&mut self) -> Result<Option<Value>> {
        let Some(channel) = &mut self.channel else { return Ok(None) };
        let data = |name: &str, bytes| json!({ "data": { name: BASE64_STANDARD.encode(bytes) } });
        let event = match channel.receive().await? {
            Event::Stdout(bytes) => data(if self.terminal { "pty" } else { "stdout" }, bytes),
            Event::Stderr(bytes) => data("stderr", bytes),
            Event::Started { .. } => return Err(Error::failed("the command started twice")),
            Event::Ended(exit) => {
                self.channel = None;
                json!({ "end": ending(&exit)? })
            }
        };
        Ok(Some(json!({ "event": event })))
    }

    fn keepalive() -> Value {
        json!({ "event": { "keepalive": {} } })
    }
}

fn ending(exit: &Exit) -> Result<Value> {
    let (code, status) = match exit {
        Exit::Code(code) => (i32::from(*code), format!("exit status {code}")),
        Exit::Signal(signal) => (-1, format!("signal {signal}")),
        _ => {
            return Err(Error::new(
                StatusCode::GATEWAY_TIMEOUT,
                exit.message().unwrap_or_default(),
            ));
        }
    };
    let error = (code != 0).then_some(&status);
    Ok(json!({ "exitCode": code, "exited": code >= 0, "status": status, "error": error }))
}

pub async fn list(Caller { guest, .. }: Caller) -> Result<Json<Value>> {
    let row =
        |(pid, Label { config, tag, .. })| json!({ "pid": pid, "config": config, "tag": tag });
    Ok(Json(json!({ "processes": jobs(&guest).await?.map(row).collect::<Value>() })))
}

async fn jobs(guest: &Guest) -> Result<impl Iterator<Item = (u32, Label)> + use<>> {
    let jobs: Vec<(u32, String)> = guest.open(Service::Job(Job::List)).await?.answer().await?;
    Ok(jobs.into_iter().filter_map(|(pid, label)| Some((pid, serde_json::from_str(&label).ok()?))))
}

pub async fn send_input(
    caller: Caller,
    Json(request): Json<ProcessRequest<WithInput>>,
) -> Result<Json<Value>> {
    feed(&caller.guest, request.process.pid(&caller.guest).await?, Some(request.details.input))
        .await
}

pub async fn close_stdin(
    caller: Caller,
    Json(request): Json<ProcessRequest<NothingElse>>,
) -> Result<Json<Value>> {
    feed(&caller.guest, request.process.pid(&caller.guest).await?, None).await
}

pub async fn stream_input(caller: Caller, body: Body) -> Result<Response> {
    let mut incoming = Incoming::new(body);
    let mut pid = None;
    while let Some(message) = incoming.next().await? {
        match message {
            Streamed::Start(request) => pid = Some(request.process.find(&caller.guest).await?.0),
            // A feed for each message, since an open one would keep all other input waiting.
            Streamed::Data(WithInput { input }) => {
                let pid = pid.ok_or_else(|| Error::invalid("name the command before its input"))?;
                feed(&caller.guest, pid, Some(input)).await?;
            }
            Streamed::Keepalive {} => {}
        }
    }
    Ok(connect::single(&json!({})))
}

pub async fn signal(
    caller: Caller,
    Json(request): Json<ProcessRequest<WithSignal>>,
) -> Result<Json<Value>> {
    let pid = request.process.pid(&caller.guest).await?;
    let signal = request.details.signal as i32;
    caller.guest.ask(Service::Signal { pid, signal }, Error::not_found).await?;
    Ok(Json(json!({})))
}

pub async fn resize(
    caller: Caller,
    Json(request): Json<ProcessRequest<WithTerminal>>,
) -> Result<Json<Value>> {
    let pid = request.process.pid(&caller.guest).await?;
    let size = request.details.pty.into();
    caller.guest.ask(Service::Resize { pid, size }, Error::not_found).await?;
    Ok(Json(json!({})))
}

/// With no `input`, ends the command's input.
async fn feed(guest: &Guest, pid: u32, input: Option<Input>) -> Result<Json<Value>> {
    let bytes = input.map(|(Input::Stdin(text) | Input::Pty(text))| BASE64_STANDARD.decode(text));
    let bytes = bytes.transpose().map_err(|_| Error::invalid("the input is not base64"))?;
    let mut channel = guest.open(Service::Job(Job::Feed { pid, end: bytes.is_none() })).await?;
    // If the agent has stopped reading, its answer says why.
    _ = channel.write(&bytes.unwrap_or_default()).await;
    channel.finish().await;
    // A command may take as long as it likes to read.
    match channel.receive().await? {
        Fed::Taken => Ok(Json(json!({}))),
        Fed::NoSuchJob => Err(no_such(pid)),
        Fed::InputClosed => Err(Error::invalid(format_args!(
            "the input of command {pid} is closed; start it with stdin enabled"
        ))),
    }
}

impl Selector {
    async fn pid(&self, guest: &Guest) -> Result<u32> {
        match self {
            Self::Pid(pid) => Ok(*pid),
            Self::Tag(_) => Ok(self.find(guest).await?.0),
        }
    }

    async fn find(&self, guest: &Guest) -> Result<(u32, Label)> {
        let mut jobs = jobs(guest).await?;
        match self {
            Self::Pid(pid) => jobs.find(|job| job.0 == *pid).ok_or_else(|| no_such(*pid)),
            Self::Tag(tag) => jobs
                .find(|job| job.1.tag.as_ref() == Some(tag))
                .ok_or_else(|| Error::not_found(format_args!("no command has the tag {tag:?}"))),
        }
    }
}

fn no_such(pid: u32) -> Error {
    Error::not_found(format_args!("no command has the process id {pid}; it may have ended"))
}
