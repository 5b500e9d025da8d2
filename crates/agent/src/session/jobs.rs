//! Commands that belong to no stream. Any number of streams may follow one, or feed it.

use std::collections::VecDeque;
use std::time::Instant;

use ramet_protocol::event_loop::{Ready, WatchList};
use ramet_protocol::jobs::{Fed, Job};
use ramet_protocol::mux::{Mux, Peer};
use ramet_protocol::service::{Event, Exec, Exit};
use rustix::process::Pid;

use super::command::Command;
use super::sandbox_user::SandboxUser;
use super::stream::Stream;
use crate::background::Background;
use crate::launch::Launcher;

#[derive(Default)]
pub struct Jobs(Vec<Running>);

struct Running {
    command: Command,
    label: String,
    followers: Vec<Stream>,
    /// They take turns, so that their bytes do not mix.
    feeders: VecDeque<Feeder>,
}

struct Feeder {
    stream: Stream,
    /// Whether the job's input is closed after this stream's bytes.
    ends_input: bool,
}

impl Jobs {
    /// Gives the stream back if it has had its whole answer.
    pub fn serve(
        &mut self,
        job: Job,
        mut stream: Stream,
        mux: &mut Mux,
        launcher: &Launcher,
    ) -> Option<Stream> {
        match job {
            Job::Start { exec, stdin, label } => match start(*exec, stdin, launcher) {
                Ok(command) => {
                    let mut job =
                        Running { command, label, followers: Vec::new(), feeders: VecDeque::new() };
                    job.follow(stream, mux);
                    self.0.push(job);
                    return None;
                }
                Err(exit) => stream.send(&Event::Ended(exit)),
            },
            Job::Follow { pid } => match self.find(pid) {
                Some(job) => {
                    job.follow(stream, mux);
                    return None;
                }
                None => stream
                    .send(&Event::Ended(Exit::NotFound(format!("no command has the pid {pid}")))),
            },
            Job::Feed { pid, end } => match self.find(pid) {
                Some(job) if job.command.takes_input() => {
                    job.feeders.push_back(Feeder { stream, ends_input: end });
                    return None;
                }
                Some(_) => stream.send(&Fed::InputClosed),
                None => stream.send(&Fed::NoSuchJob),
            },
            Job::List => {
                let jobs = self.0.iter().map(|job| (job.command.pid(), &job.label));
                stream.send(&jobs.collect::<Vec<_>>());
            }
        }
        Some(stream)
    }

    pub fn command(&self, pid: u32) -> Option<&Command> {
        self.0.iter().map(|job| &job.command).find(|command| command.pid() == pid)
    }

    pub fn forget_streams(&mut self) {
        for job in &mut self.0 {
            job.followers.clear();
            job.feeders.clear();
        }
    }

    pub fn process_ended(&mut self, pid: Pid, exit: &Exit) {
        for job in &mut self.0 {
            job.command.process_ended(pid, exit);
        }
    }

    pub fn watch<'a>(&'a self, mux: &Mux, list: &mut WatchList<'a>) {
        for job in &self.0 {
            for stream in &job.followers {
                stream.watch(mux, list);
            }
            let feeder = job.feeders.front().map(|feeder| feeder.stream.id);
            let has_input = feeder.is_some_and(|id| !mux.inbox(id).is_empty());
            let feeder_is_done = feeder.is_some_and(|id| mux.at_end(id));
            let must_drop_input = has_input && !job.command.takes_input();
            if feeder_is_done || must_drop_input {
                list.until(Instant::now());
            }
            job.command.watch_for(has_input, job.has_room(mux), list);
        }
    }

    /// Returns the streams that have nothing more to hear.
    pub fn pump(
        &mut self,
        mux: &mut Mux,
        ready: &Ready,
        background: &mut Background,
    ) -> Vec<Stream> {
        let mut released = Vec::new();
        let finished: Vec<_> =
            self.0.extract_if(.., |job| !job.pump(mux, ready, &mut released)).collect();
        for job in finished {
            job.command.end(background);
            released.extend(job.followers);
            released.extend(job.feeders.into_iter().map(Feeder::answer));
        }
        released
    }

    fn find(&mut self, pid: u32) -> Option<&mut Running> {
        self.0.iter_mut().find(|job| job.command.pid() == pid)
    }
}

fn start(mut exec: Exec, stdin: bool, launcher: &Launcher) -> Result<Command, Exit> {
    let user = SandboxUser::find(exec.user.take(), launcher);
    user.map_err(|error| Exit::Refused(error.to_string()))?.apply_to(&mut exec);
    let mut command = Command::start(&exec, launcher)?;
    if !stdin {
        command.end_input();
    }
    Ok(command)
}

impl Running {
    fn follow(&mut self, mut stream: Stream, mux: &mut Mux) {
        stream.send(&Event::Started { pid: self.command.pid() });
        stream.flush(mux);
        self.followers.push(stream);
    }

    /// The slowest follower sets the pace, so that none misses any output.
    fn has_room(&self, mux: &Mux) -> bool {
        self.followers.iter().all(|stream| stream.has_room(mux))
    }

    fn pump(&mut self, mux: &mut Mux, ready: &Ready, released: &mut Vec<Stream>) -> bool {
        released.extend(self.followers.extract_if(.., |one| mux.peer(one.id) == Peer::Closed));
        if let Some(id) = self.feeders.front().map(|feeder| feeder.stream.id) {
            self.command.feed(id, mux, ready);
            let gone = mux.peer(id) == Peer::Closed;
            if let Some(feeder) = self.feeders.pop_front_if(|_| mux.at_end(id) || gone) {
                if feeder.ends_input {
                    self.command.end_input();
                }
                released.push(feeder.answer());
            }
        }
        for stream in &mut self.followers {
            stream.flush(mux);
        }
        let has_room = self.has_room(mux);
        let report = |event: &Event| {
            for stream in &mut self.followers {
                stream.send(event);
            }
        };
        let running = self.command.advance(has_room, ready, report);
        for stream in &mut self.followers {
            stream.flush(mux);
        }
        running
    }
}

impl Feeder {
    /// A command may end on the very input that it is fed, so its end is no failure of the feeder's.
    fn answer(mut self) -> Stream {
        self.stream.send(&Fed::Taken);
        self.stream
    }
}
