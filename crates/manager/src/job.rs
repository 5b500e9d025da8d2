//! Every kind of process that Ramet starts for a VM.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use ramet_core::Name;
use ramet_net::ports::{self, Listener};
use ramet_node::Cleanup;
use ramet_protocol::framing::Framing;
use ramet_protocol::ipc::Fd;
use ramet_protocol::service::Service;
use ramet_spawn::{SingleThreaded, supervise};
use ramet_vmm::process::confine_network;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::agent::send_request;
use crate::emulator_link::connector::AgentRoute;
use crate::emulator_link::tunnel::OuterTunnel;

/// What a process is started to do.
#[derive(Debug, Serialize, Deserialize)]
pub enum Job {
    /// Runs one VM, which arrives on this socket.
    Vmm(Fd),
    /// Tidies up after a throwaway VM.
    Cleanup(Cleanup),
    /// Keeps a VM's network running until its VMM ends.
    Network {
        /// The process to keep running.
        stack: Stack,
        /// Becomes readable when the VMM ends.
        vmm_ended: Fd,
    },
    /// Keeps a VM's published ports working until its VMM ends.
    Ports(Acceptor),
    /// Joins a helper to a VM in the emulated host.
    Tunnel(OuterTunnel),
}

/// The confined process that runs a VM's user-mode network.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stack {
    pub config: ramet_net::Config,
    pub packets: Fd,
    pub denial_log: Fd,
    pub lease: Fd,
}

/// The process that accepts connections to a VM's published ports.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptor {
    pub listeners: Vec<Listener>,
    pub route: AgentRoute,
    pub vm: Name,
    pub vmm_ended: Fd,
    pub lease: Fd,
}

impl ramet_spawn::Job for Job {
    fn process_name(&self) -> &'static CStr {
        match self {
            Self::Vmm(_) => c"ramet-vmm",
            Self::Cleanup(_) => c"ramet-cleanup",
            Self::Network { .. } | Self::Ports(_) => c"ramet-helper",
            Self::Tunnel(_) => c"ramet-tunnel",
        }
    }

    fn run(self, single_threaded: SingleThreaded) -> io::Result<()> {
        match self {
            Self::Vmm(lifeline) => ramet_vmm::process::main(lifeline.take()),
            Self::Cleanup(cleanup) => cleanup.run().map_err(io::Error::other),
            Self::Network { stack, vmm_ended } => {
                // Setting up would compete with the guest's start, and many never send a packet.
                if !await_first_packet(stack.packets.file())? {
                    return Ok(());
                }
                supervise(&single_threaded, vmm_ended.file().as_fd(), |workers| {
                    workers.start(c"ramet-network", &stack, run_stack)
                })
            }
            Self::Ports(acceptor) => {
                supervise(&single_threaded, acceptor.vmm_ended.file().as_fd(), |workers| {
                    let (to_relay, to_acceptor) = UnixStream::pair()?;
                    workers.start(c"ramet-relay", &Fd::new(to_acceptor), run_relay)?;
                    let input = (acceptor.clone(), Fd::new(to_relay));
                    workers.start(c"ramet-ports", &input, run_acceptor)
                })
            }
            Self::Tunnel(tunnel) => tunnel.run(),
        }
    }
}

/// Returns false if the link was closed with nothing on it.
fn await_first_packet(link: &File) -> io::Result<bool> {
    let mut watched = [PollFd::new(link, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
    let is_closed = watched[0].revents().intersects(PollFlags::HUP | PollFlags::ERR);
    Ok(!is_closed || rustix::io::ioctl_fionread(link)? > 0)
}

fn run_stack(Stack { config, packets, denial_log, lease: _lease }: Stack) -> io::Result<()> {
    confine_network()?;
    ramet_net::run(packets.take(), config, denial_log.take::<File>())
}

fn run_relay(acceptor: Fd) -> io::Result<()> {
    confine_network()?;
    ports::relay(&acceptor.take())
}

fn run_acceptor((acceptor, relay): (Acceptor, Fd)) -> io::Result<()> {
    let Acceptor { listeners, route, vm, vmm_ended, lease } = acceptor;
    // Its own limit on connections bounds its sockets.
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let dial = move |port| {
        let stream = route.dial(&vm).map_err(io::Error::other)?;
        send_request(&stream, &(Service::Tcp { port }, Framing::Chunked))?;
        Ok(stream)
    };
    ports::accept(listeners, relay.take(), vmm_ended.file().as_fd(), lease, dial)
}
