//! Starts the processes of VMs on this machine, through the spawner.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use ramet_cgroup::Entry;
use ramet_core::{Context, Name, Result, found};
use ramet_net::Port;
use ramet_net::ports::{self, Listener};
use ramet_node::{Cleanup, HelperLinks, HelperPlan, Runtime, VmmStart};
use ramet_protocol::ipc::Fd;
use ramet_spawn::{CgroupEntry, Order, Spawner};

use crate::config::Config;
use crate::emulator_link::connector::AgentRoute;
use crate::job::{Acceptor, Job, Stack};

#[derive(Debug)]
pub struct ProcessRuntime {
    spawner: Arc<Spawner>,
    log_filter: Option<String>,
    /// The name server for guests, if it is not this machine's.
    dns: Option<SocketAddr>,
    route: AgentRoute,
}

impl ProcessRuntime {
    pub fn new(config: &Config) -> Self {
        Self {
            spawner: config.spawner(),
            log_filter: config.log.clone(),
            dns: config.dns,
            route: AgentRoute::of(config),
        }
    }

    /// Starts a process outside any VM's cgroup.
    pub fn spawn(&self, what: &str, job: Job, log: Option<Fd>) -> Result<()> {
        self.place(CgroupEntry::default(), job, log).cannot(format_args!("start {what}"))
    }

    /// A helper that cannot enter its cgroup is better than none.
    fn spawn_helper(&self, what: &str, job: Job, cgroup: Option<File>, log: Fd) -> Result<()> {
        let cgroup = CgroupEntry { folder: cgroup.map(Fd::new), tasks: Vec::new() };
        let mut order = Order { job, cgroup, log: Some(log), log_filter: self.log_filter.clone() };
        let mut outcome = self.spawner.spawn(&order);
        if outcome.as_ref().is_err_and(ramet_spawn::Error::is_cgroup_out_of_reach) {
            order.cgroup = CgroupEntry::default();
            outcome = self.spawner.spawn(&order);
        }
        outcome.cannot(format_args!("start {what}"))
    }

    fn place(
        &self,
        cgroup: CgroupEntry,
        job: Job,
        log: Option<Fd>,
    ) -> std::result::Result<(), ramet_spawn::Error> {
        self.spawner.spawn(&Order { job, cgroup, log, log_filter: self.log_filter.clone() })
    }

    fn resolvers(&self) -> Result<Vec<SocketAddr>> {
        if let Some(server) = self.dns {
            return Ok(vec![server]);
        }
        let text = found(std::fs::read_to_string("/etc/resolv.conf"));
        Ok(ramet_net::parse_resolvers(&text.cannot("read /etc/resolv.conf")?.unwrap_or_default()))
    }
}

impl Runtime for ProcessRuntime {
    fn start_vmm(&self, Entry { folder, tasks }: Entry, log: File) -> Result<VmmStart> {
        let (lifeline, theirs) = UnixStream::pair().cannot("make a socket")?;
        let tasks = tasks.into_iter().map(Fd::new).collect();
        let cgroup = CgroupEntry { folder: folder.map(Fd::new), tasks };
        match self.place(cgroup, Job::Vmm(Fd::new(theirs)), Some(Fd::new(log))) {
            Err(error) if error.is_cgroup_out_of_reach() => {
                Ok(VmmStart::CgroupOutOfReach(ramet_core::describe(&error)))
            }
            placed => placed.map(|()| VmmStart::Started(lifeline)).cannot("start a VMM"),
        }
    }

    fn start_helper(
        &self,
        vm: &Name,
        plan: HelperPlan,
        cgroup: Option<File>,
        connect: &dyn Fn() -> Result<HelperLinks>,
    ) -> Result<Vec<Port>> {
        let HelperLinks { packets, console_log, log, vmm_ended, lease } = connect()?;
        match plan {
            HelperPlan::Network(policy) => {
                let stack = Stack {
                    config: ramet_net::Config { policy, resolvers: self.resolvers()? },
                    packets: packets.expect("a network has a link"),
                    denial_log: console_log,
                    lease,
                };
                self.spawn_helper("the network", Job::Network { stack, vmm_ended }, cgroup, log)?;
                Ok(Vec::new())
            }
            HelperPlan::Ports { requested, previous, bind_timeout } => {
                let listeners = bind_all(&requested, &previous, bind_timeout)?;
                let bound = listeners.iter().map(|listener| listener.port).collect();
                let route = self.route.clone();
                let acceptor = Acceptor { listeners, route, vm: vm.clone(), vmm_ended, lease };
                self.spawn_helper("the published ports", Job::Ports(acceptor), cgroup, log)?;
                Ok(bound)
            }
        }
    }

    fn start_cleanup(&self, cleanup: Cleanup) -> Result<()> {
        self.spawn("the clean-up", Job::Cleanup(cleanup), None)
    }
}

fn bind_all(requested: &[Port], previous: &[Port], timeout: Duration) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (position, port) in requested.iter().enumerate() {
        let bound = ports::bind(*port, previous.get(position).copied(), timeout);
        let bound = bound.cannot(format_args!("publish {}", port.host));
        listeners.push(bound.map_err(|error| error.append("; host port 0 picks a free one"))?);
    }
    Ok(listeners)
}
