//! The process that owns QEMU: it boots the host, admits callers, and ends the host when it is idle.
//!
//! It starts in the host's folder, with the listener as its stdin.

use std::fs::{self, File};
use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ramet_protocol::control::{Control, Identity, Wake};
use ramet_protocol::event_loop::Source;
use ramet_protocol::mux::MAX_STREAMS;
use ramet_protocol::service::{Exec, Exit, Program};
use ramet_protocol::wire;
use rustix::process::{Resource, Rlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::channel::{KICK_INTERVAL, command};
use crate::folder::{INITRAMFS, PLAN, SOCKET};
use crate::handshake::{Answer, Hello, Status};
use crate::machine::Machine;
use crate::plan::Plan;
use crate::process::TERMINATION_SIGNALS;
use crate::root::RAMET;
use crate::timeouts::{BOOT_TIMEOUT, POWER_OFF_TIMEOUT, STOP_VMS_TIMEOUT};
use crate::version::Version;

/// Ramet's home folder inside the host.
const HOME: &str = "/store";
const BUSY_CHECK_TIMEOUT: Duration = Duration::from_secs(60);
/// Callers send their `Hello` as soon as they connect. One that misses this connects again.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);

/// The whole of `ramet __emulator VERSION`.
pub fn supervise() -> ExitCode {
    // After a failure it closes last, since callers read the log as soon as it does.
    let mut listener = None;
    match run(&mut listener) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(listener: &mut Option<UnixListener>) -> io::Result<()> {
    let listening = listener.insert(take_listener()?);
    launchers_version().check().map_err(io::Error::other)?;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut supervisor = Supervisor::boot()?;
    supervisor.serve(listening)?;
    *listener = None;
    supervisor.shut_down()
}

fn launchers_version() -> Version {
    let number = std::env::args().nth(2).and_then(|text| text.parse().ok());
    number.map_or(Version::FIRST, Version)
}

fn take_listener() -> io::Result<UnixListener> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.local_addr().map_err(|_| io::Error::other("only Ramet itself runs this command"))?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

struct Supervisor {
    plan: Plan,
    machine: Machine,
    /// Whether one of the [`TERMINATION_SIGNALS`] has arrived.
    signalled: Arc<AtomicBool>,
}

impl Supervisor {
    fn boot() -> io::Result<Self> {
        let plan: Plan = wire::receive(File::open(PLAN)?)?;
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in TERMINATION_SIGNALS {
            signal_hook::flag::register(signal, signalled.clone())?;
        }
        let mut machine = Machine::start(&plan.spec)?;
        let deadline = Instant::now() + BOOT_TIMEOUT;
        match machine.channel.ask(Control::Wake(Box::new(first_wake()?)), BOOT_TIMEOUT)? {
            Control::Awake(Ok(_)) => fs::remove_file(INITRAMFS)?,
            other => return Err(io::Error::other(format!("the agent answered {other:?}"))),
        }
        let follow_rtc = Exec { program: Program::Tool, detach: true, ..command(&["follow-rtc"]) };
        let cpus = plan.spec.cpus.to_string();
        let set_up = command(&["sh", "-c", include_str!("setup.sh"), "setup", &cpus]);
        for step in [follow_rtc, set_up] {
            let run = machine.channel.run(step, deadline - Instant::now())?;
            if let Some(exit) = run.exit.filter(|exit| *exit != Exit::Code(0)) {
                let output = String::from_utf8_lossy(&run.output);
                return Err(io::Error::other(format!("set-up ended with {exit:?}: {output}")));
            }
        }
        Ok(Self { plan, machine, signalled })
    }

    /// Returns when the host should end.
    fn serve(&mut self, listener: &UnixListener) -> io::Result<()> {
        let callers = Source::new(listener.as_fd());
        let mut last_used = Instant::now();
        let mut last_kick = Instant::now();
        while !self.signalled.load(Ordering::Relaxed) {
            let channel = &mut self.machine.channel;
            let was_in_use = channel.streams() > 0;
            // Past the limit, callers wait in the listener's queue.
            let accepting = (channel.streams() < MAX_STREAMS).then_some(&callers);
            let has_caller = channel.turn(accepting, last_kick + KICK_INTERVAL)?;
            if was_in_use {
                last_used = Instant::now();
            }
            if has_caller && let Ok((caller, _)) = listener.accept() {
                if self.answer(caller).is_break() {
                    break;
                }
            } else if last_kick.elapsed() >= KICK_INTERVAL {
                last_kick = Instant::now();
                channel.kick();
                // With its folder removed, nobody could reach the host, or stop it.
                if fs::symlink_metadata(SOCKET).is_err() {
                    break;
                }
                if last_used.elapsed() > self.plan.idle_timeout {
                    // Nobody is admitted between this answer and the end, so no VM can start.
                    if !self.is_busy() {
                        break;
                    }
                    last_used = Instant::now();
                }
            }
        }
        Ok(())
    }

    /// Shuts down the VMs, and then the host. To a guest, the end of its host is a power cut.
    fn shut_down(&mut self) -> io::Result<()> {
        let channel = &mut self.machine.channel;
        // No call that is under way may start a VM after they have been listed.
        channel.close_streams();
        // A host that has hung is not worth the long wait.
        channel.run(command(&["true"]), POWER_OFF_TIMEOUT)?;
        match channel.run(command(&[RAMET, "__stop-all", HOME]), STOP_VMS_TIMEOUT) {
            Ok(run) => eprint!("{}", String::from_utf8_lossy(&run.output)),
            Err(error) => eprintln!("cannot shut down the VMs: {error}"),
        }
        channel.shut_down(POWER_OFF_TIMEOUT)
    }

    /// Breaks if the host should end. A caller that fails harms only itself.
    fn answer(&mut self, caller: UnixStream) -> ControlFlow<()> {
        let hello =
            caller.set_read_timeout(Some(HELLO_TIMEOUT)).and_then(|()| wire::receive(&caller));
        let reply = |answer: Answer| wire::send(&caller, &answer);
        match hello {
            // This is the only refusal that the first release understands.
            Ok(Hello::Stream(build, Version::FIRST)) if build == self.plan.build => {
                _ = reply(Answer::OtherBuildInUse);
            }
            Ok(Hello::Stream(build, version)) if build == self.plan.build => {
                if reply(Answer::Version(Version::CURRENT)).is_ok() && version == Version::CURRENT {
                    _ = self.machine.channel.attach(caller);
                }
            }
            Ok(Hello::Stream(..)) if self.is_busy() => _ = reply(Answer::OtherBuildInUse),
            Ok(Hello::Stream(..) | Hello::Stop) => return ControlFlow::Break(()),
            Ok(Hello::Status) => _ = reply(Answer::Status(self.status())),
            Err(_) => {}
        }
        ControlFlow::Continue(())
    }

    fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            cpus: self.plan.spec.cpus,
            memory: self.plan.spec.memory,
            streams: self.machine.channel.streams(),
        }
    }

    /// When in doubt it is, since ending the host ends its VMs.
    fn is_busy(&mut self) -> bool {
        const NO_LIVE_VMS: Exit = Exit::Code(1);
        let channel = &mut self.machine.channel;
        if channel.streams() > 0 {
            return true;
        }
        let check = channel.run(command(&[RAMET, "__busy", HOME]), BUSY_CHECK_TIMEOUT);
        !check.is_ok_and(|run| run.exit == Some(NO_LIVE_VMS))
    }
}

fn first_wake() -> io::Result<Wake> {
    let identity =
        Identity { hostname: "ramet-host".into(), machine_id: random()?, boot_id: random()? };
    Ok(Wake {
        entropy: random()?,
        clock: None,
        identity: Some(identity),
        defaults: None,
        added_memory: Vec::new(),
        network: false,
    })
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
