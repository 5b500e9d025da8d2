//! The process that owns QEMU: it boots the host, admits callers, and ends the host when it is idle.
//!
//! It starts in the host's folder, with the listener as its stdin.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ramet_protocol::control::{Control, Identity, Wake};
use ramet_protocol::mux::MAX_STREAMS;
use ramet_protocol::service::{Exec, Exit, Program};
use ramet_protocol::wire;
use rustix::process::{Resource, Rlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::channel::NUDGE_INTERVAL;
use crate::folder::{INITRAMFS, PLAN, SOCKET};
use crate::greeting::{Answer, Hello, Status};
use crate::launch::Plan;
use crate::machine::Machine;
use crate::process::END_SIGNALS;
use crate::root::RAMET;
use crate::version::Version;

pub const BOOT_LIMIT: Duration = Duration::from_secs(120);
pub const SHUTDOWN_LIMIT: Duration = STOP_VMS_LIMIT.saturating_add(POWER_OFF_LIMIT);
const STOP_VMS_LIMIT: Duration = Duration::from_secs(300);
const POWER_OFF_LIMIT: Duration = Duration::from_secs(30);
const BUSY_LIMIT: Duration = Duration::from_secs(60);
/// Callers greet as soon as they connect. One that misses this dials again.
const GREETING_LIMIT: Duration = Duration::from_secs(2);

/// The whole of `ramet __emulator VERSION`.
pub fn supervise() -> ExitCode {
    // After a failure it closes last, since callers read the log as soon as it does.
    let mut listener = None;
    let result = take_listener().and_then(|taken| {
        let open = listener.insert(taken);
        launchers_version().check().map_err(io::Error::other)?;
        let mut supervisor = Supervisor::boot()?;
        supervisor.serve(open)?;
        listener = None;
        supervisor.shut_down()
    });
    result.map_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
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
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    Ok(listener)
}

struct Supervisor {
    plan: Plan,
    machine: Machine,
    /// Whether one of the [`END_SIGNALS`] has arrived.
    signalled: Arc<AtomicBool>,
}

impl Supervisor {
    fn boot() -> io::Result<Self> {
        let plan: Plan = wire::receive(File::open(PLAN)?)?;
        let signalled = Arc::new(AtomicBool::new(false));
        for signal in END_SIGNALS {
            signal_hook::flag::register(signal, signalled.clone())?;
        }
        let mut machine = Machine::start(&plan.spec)?;
        let deadline = Instant::now() + BOOT_LIMIT;
        let identity =
            Identity { hostname: "ramet-host".into(), machine_id: random()?, boot_id: random()? };
        let wake = Wake {
            entropy: random()?,
            clock: None,
            identity: Some(identity),
            defaults: None,
            added_memory: Vec::new(),
            network: false,
        };
        match machine.channel.ask(Control::Wake(Box::new(wake)), BOOT_LIMIT)? {
            Control::Awake(Ok(_)) => fs::remove_file(INITRAMFS)?,
            other => return Err(io::Error::other(format!("the agent answered {other:?}"))),
        }
        let clock = Exec { program: Program::Tool, detach: true, ..command(&["follow-rtc"]) };
        let cpus = plan.spec.cpus.to_string();
        for step in [clock, command(&["sh", "-c", include_str!("setup.sh"), "setup", &cpus])] {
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
        let (mut used, mut ticked) = (Instant::now(), Instant::now());
        while !self.signalled.load(Ordering::Relaxed) {
            let channel = &mut self.machine.channel;
            let in_use = channel.streams() > 0;
            // Past the limit, callers wait in the listener's queue.
            let door = (channel.streams() < MAX_STREAMS).then(|| listener.as_fd());
            let knocked = channel.turn(door, ticked + NUDGE_INTERVAL)?;
            if in_use {
                used = Instant::now();
            }
            if knocked && let Ok((caller, _)) = listener.accept() {
                if !self.answer(caller) {
                    return Ok(());
                }
            } else if ticked.elapsed() >= NUDGE_INTERVAL {
                ticked = Instant::now();
                channel.nudge();
                // With its folder removed, nobody could reach the host, or stop it.
                if fs::symlink_metadata(SOCKET).is_err() {
                    return Ok(());
                }
                if used.elapsed() > self.plan.idle {
                    // Nobody is admitted between this answer and the end, so no VM can start.
                    if !self.busy() {
                        return Ok(());
                    }
                    used = Instant::now();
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
        channel.run(command(&["true"]), POWER_OFF_LIMIT)?;
        match channel.run(command(&[RAMET, "__stop-all", "/store"]), STOP_VMS_LIMIT) {
            Ok(run) => eprint!("{}", String::from_utf8_lossy(&run.output)),
            Err(error) => eprintln!("cannot shut down the VMs: {error}"),
        }
        channel.shut_down(POWER_OFF_LIMIT)
    }

    /// Returns whether the host goes on. A caller that fails harms only itself.
    fn answer(&mut self, caller: UnixStream) -> bool {
        let hello = caller.set_read_timeout(Some(GREETING_LIMIT));
        let mut admitted = false;
        let answer = match hello.and_then(|()| wire::receive(&caller)) {
            Ok(Hello::Stream(build, version)) if build == self.plan.build => {
                admitted = version == Version::CURRENT;
                // This is the only refusal that the first release understands.
                if version == Version::FIRST {
                    Answer::Stale
                } else {
                    Answer::Version(Version::CURRENT)
                }
            }
            Ok(Hello::Stream(..)) if self.busy() => Answer::Stale,
            Ok(Hello::Stream(..) | Hello::Stop) => return false,
            Ok(Hello::Status) => Answer::Status(Status {
                pid: std::process::id(),
                cpus: self.plan.spec.cpus,
                memory: self.plan.spec.memory,
                streams: self.machine.channel.streams(),
            }),
            Err(_) => return true,
        };
        if wire::send(&caller, &answer).is_ok() && admitted {
            _ = self.machine.channel.attach(caller);
        }
        true
    }

    /// When in doubt it is, since ending the host ends its VMs.
    fn busy(&mut self) -> bool {
        let channel = &mut self.machine.channel;
        channel.streams() > 0 || {
            let run = channel.run(command(&[RAMET, "__busy", "/store"]), BUSY_LIMIT);
            !run.is_ok_and(|run| run.exit == Some(Exit::Code(1)))
        }
    }
}

fn command(argv: &[&str]) -> Exec {
    Exec { argv: argv.iter().map(Into::into).collect(), ..Exec::default() }
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
