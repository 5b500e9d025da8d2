//! The streams that the host has opened: each reads a request, then serves it.

mod command;
mod inetd;
mod jobs;
mod sandbox_user;
mod stdio;
mod stream;
mod tcp;

use ramet_protocol::event_loop::{Ready, WatchList};
use ramet_protocol::jobs::Job;
use ramet_protocol::mux::{Mux, Peer, StreamId};
use ramet_protocol::service::{Event, Exec, Exit, Outcome, Service};
use rustix::process::{Pid, Signal};

use self::command::Command;
use self::inetd::Inetd;
use self::jobs::Jobs;
use self::sandbox_user::SandboxUser;
use self::stream::Stream;
use self::tcp::Tcp;
use crate::background::Background;
use crate::launch::Launcher;

#[derive(Default)]
pub struct Sessions {
    open: Vec<Session>,
    jobs: Jobs,
    background: Background,
}

struct Session {
    stream: Stream,
    state: State,
}

enum State {
    /// Holds as much of the request as has arrived.
    ReadingRequest(Vec<u8>),
    Command(Command),
    Inetd(Inetd),
    Tcp(Tcp),
    /// The stream is about to be handed to [`Jobs`].
    Job(Job),
    /// The stream closes once all that is queued on it has been sent.
    Done,
}

impl Sessions {
    pub fn open(&mut self, id: StreamId) {
        self.open
            .push(Session { stream: Stream::new(id), state: State::ReadingRequest(Vec::new()) });
    }

    /// Ends every session and kills its command, without a word to the host. Jobs go on.
    pub fn abandon_all(&mut self) {
        self.jobs.forget_streams();
        for mut session in self.open.drain(..) {
            session.end(&mut self.background);
        }
    }

    pub fn process_ended(&mut self, pid: Pid, exit: &Exit) {
        self.background.process_ended(pid);
        self.jobs.process_ended(pid, exit);
        for session in &mut self.open {
            match &mut session.state {
                State::Command(command) => command.process_ended(pid, exit),
                State::Inetd(inetd) => inetd.process_ended(pid),
                _ => {}
            }
        }
    }

    pub fn watch<'a>(&'a self, mux: &Mux, list: &mut WatchList<'a>) {
        self.background.watch(list);
        self.jobs.watch(mux, list);
        for Session { stream, state } in &self.open {
            stream.watch(mux, list);
            match state {
                State::Command(command) => command.watch(stream, mux, list),
                State::Inetd(inetd) => inetd.watch(stream, mux, list),
                State::Tcp(tcp) => tcp.watch(stream, mux, list),
                State::ReadingRequest(_) | State::Job(_) | State::Done => {}
            }
        }
    }

    pub fn pump(&mut self, mux: &mut Mux, ready: &Ready, launcher: &Launcher) {
        self.background.pump(ready);
        let released = self.jobs.pump(mux, ready, &mut self.background);
        self.open.extend(released.into_iter().map(|stream| Session { stream, state: State::Done }));
        let mut index = 0;
        while index < self.open.len() {
            self.begin(index, mux, launcher);
            if matches!(self.open[index].state, State::Job(_)) {
                if let Session { stream, state: State::Job(job) } = self.open.remove(index) {
                    let answered = self.jobs.serve(job, stream, mux, launcher);
                    self.open.extend(answered.map(|stream| Session { stream, state: State::Done }));
                }
            } else if self.open[index].pump(mux, ready, &mut self.background) {
                index += 1;
            } else {
                mux.close(self.open.remove(index).stream.id);
            }
        }
    }

    /// Starts to serve a session if its request has just become complete.
    fn begin(&mut self, index: usize, mux: &mut Mux, launcher: &Launcher) {
        let Session { stream, state: State::ReadingRequest(partial) } = &mut self.open[index]
        else {
            return;
        };
        let id = stream.id;
        let outcome = match stream.read_request(mux, partial) {
            Ok(None) => return,
            Err(error) => Err(format!("the agent cannot read this request: {error}")),
            Ok(Some(Service::Exec(exec))) => {
                let session = &mut self.open[index];
                session.start_command(&exec, launcher, &mut self.background);
                return;
            }
            Ok(Some(Service::Tcp { port })) => {
                let tcp = Tcp::new(port, partial);
                self.open[index].state = State::Tcp(tcp);
                return;
            }
            Ok(Some(Service::Job(job))) => {
                self.open[index].state = State::Job(job);
                return;
            }
            Ok(Some(Service::Inetd { argv })) => {
                let argv = argv.into_iter().map(Into::into).collect();
                Inetd::start(&Exec { argv, ..Exec::default() }, id, launcher).map(State::Inetd)
            }
            Ok(Some(Service::Files { user })) => SandboxUser::find(user, launcher)
                .map_err(|error| error.to_string())
                .and_then(|user| Inetd::start(&user.files_tool(), id, launcher))
                .map(State::Inetd),
            Ok(Some(Service::Signal { pid, signal })) => {
                send_signal(pid, signal).map(|()| State::Done)
            }
            Ok(Some(Service::Resize { pid, size })) => {
                self.command(pid).and_then(|command| command.resize(size)).map(|()| State::Done)
            }
        };
        let session = &mut self.open[index];
        session.stream.send::<Outcome>(&outcome.as_ref().map(drop).map_err(String::clone));
        session.state = outcome.unwrap_or(State::Done);
    }

    fn command(&self, pid: u32) -> Result<&Command, String> {
        let found = self.open.iter().find_map(|session| match &session.state {
            State::Command(command) if command.pid() == pid => Some(command),
            _ => None,
        });
        let found = found.or_else(|| self.jobs.command(pid));
        found.ok_or_else(|| format!("no attached command has the process id {pid}"))
    }
}

impl Session {
    fn start_command(&mut self, exec: &Exec, launcher: &Launcher, background: &mut Background) {
        self.state = State::Done;
        match Command::start(exec, launcher) {
            Ok(command) => {
                self.stream.send(&Event::Started { pid: command.pid() });
                if exec.detach {
                    command.detach(background);
                } else {
                    self.state = State::Command(command);
                }
            }
            Err(exit) => self.stream.send(&Event::Ended(exit)),
        }
    }

    /// Returns false once the stream should close.
    fn pump(&mut self, mux: &mut Mux, ready: &Ready, background: &mut Background) -> bool {
        let stream = &mut self.stream;
        let wanted = mux.peer(stream.id) != Peer::Closed;
        stream.flush(mux);
        let serving = match &mut self.state {
            State::ReadingRequest(_) => !mux.at_end(stream.id),
            State::Command(command) => wanted && command.pump(stream, mux, ready),
            State::Inetd(inetd) => wanted && inetd.pump(stream, mux, ready),
            State::Tcp(tcp) => tcp.pump(stream, mux, ready),
            State::Job(_) | State::Done => false,
        };
        if !serving {
            self.end(background);
        }
        self.stream.flush(mux);
        serving || (wanted && !self.stream.is_flushed())
    }

    fn end(&mut self, background: &mut Background) {
        match std::mem::replace(&mut self.state, State::Done) {
            State::Command(command) => command.end(background),
            State::Inetd(inetd) => inetd.end(),
            _ => {}
        }
    }
}

fn send_signal(pid: u32, number: i32) -> Outcome {
    // Group 1 would mean every process.
    let group = i32::try_from(pid).ok().filter(|pid| *pid > 1).and_then(Pid::from_raw);
    let group = group.ok_or_else(|| format!("{pid} is not the process id of a command"))?;
    let signal =
        Signal::from_named_raw(number).ok_or_else(|| format!("unknown signal {number}"))?;
    rustix::process::kill_process_group(group, signal)
        .map_err(|error| format!("cannot signal process {pid}: {error}"))
}
