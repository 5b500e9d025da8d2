//! The guest's init: it sets up the root, then serves the host from one single-threaded loop.
//!
//! Started as anything but process 1, it is one of the [`tools`].

mod account;
mod agent;
mod background;
mod boot;
mod children;
mod connections;
mod flush;
mod hooks;
mod identity;
mod launch;
mod memory;
mod network;
mod port;
mod power;
mod session;
mod spawn;
mod support;
mod sys;
mod tools;
mod workloads;

use std::process::ExitCode;

fn main() -> ExitCode {
    if !rustix::process::getpid().is_init() {
        return tools::run();
    }
    std::panic::set_hook(Box::new(|panic| power::fail(panic)));
    match agent::Agent::boot().and_then(agent::Agent::serve) {
        Ok(()) => power::shut_down(),
        Err(error) => power::fail(error),
    }
}
