//! Applies the policy: gathers the facts it needs, remembers what names resolved to, and logs refusals.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::policy::{Destination, Policy, on_host};

const MAX_RESOLVED: usize = 4096;
const LOG_WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 20;
const MAX_LOG_BYTES: usize = 1 << 20;

pub(crate) struct Gate {
    policy: Policy,
    names: HashMap<Ipv4Addr, Vec<String>>,
    /// One element for each name in `names`, oldest first.
    resolved: VecDeque<Ipv4Addr>,
    log: Box<dyn Write>,
    log_bytes: usize,
    window: (Instant, u32),
}

impl Gate {
    pub fn new(policy: Policy, log: Box<dyn Write>) -> Self {
        Self {
            policy,
            names: HashMap::new(),
            resolved: VecDeque::new(),
            log,
            log_bytes: 0,
            window: (Instant::now(), 0),
        }
    }

    /// Closes the addresses that look-ups opened. The log's limits are the VM's, so they go on.
    pub fn forget(&mut self) {
        self.names.clear();
        self.resolved.clear();
    }

    /// Where to connect for a guest that asked for `remote`, if it may.
    pub fn admit(&mut self, protocol: &str, remote: SocketAddrV4) -> Option<SocketAddrV4> {
        let target = on_host(remote);
        let names = self.names.get(target.ip()).map_or(&[][..], Vec::as_slice);
        let verdict = self.policy.check(destination(*target.ip(), names), Some(target.port()));
        verdict
            .map_err(|denial| self.deny(format_args!("{protocol} to {target}"), denial))
            .ok()
            .map(|()| target)
    }

    pub fn admit_name(&mut self, name: &str) -> bool {
        self.policy
            .check_name(name)
            .map_err(|denial| self.deny(format_args!("the name {name}"), denial))
            .is_ok()
    }

    /// Whether the guest may learn that `name` is at `address`. If so, rules for the name now cover the address.
    pub fn admit_answer(&mut self, name: &str, address: Ipv4Addr) -> bool {
        let name = [name.to_owned()];
        if let Err(denial) = self.policy.check(destination(address, &name), None) {
            self.deny(format_args!("the name {} at {address}", name[0]), denial);
            return false;
        }
        let names = self.names.entry(address).or_default();
        if !names.contains(&name[0]) {
            names.extend(name);
            self.resolved.push_back(address);
        }
        if self.resolved.len() > MAX_RESOLVED
            && let Some(oldest) = self.resolved.pop_front()
            && let Some(names) = self.names.get_mut(&oldest)
        {
            names.remove(0);
            if names.is_empty() {
                self.names.remove(&oldest);
            }
        }
        true
    }

    pub fn deny(&mut self, what: impl Display, why: impl Display) {
        if self.window.0.elapsed() >= LOG_WINDOW {
            self.window = (Instant::now(), 0);
        }
        if self.window.1 > LINES_PER_WINDOW || self.log_bytes > MAX_LOG_BYTES {
            return;
        }
        self.window.1 += 1;
        let mut line = if self.window.1 > LINES_PER_WINDOW {
            "network: too many denials; some are not logged\n".to_owned()
        } else {
            format!("network: denied {what}: {why}\n")
        };
        self.log_bytes += line.len();
        if self.log_bytes > MAX_LOG_BYTES {
            "network: the log is full; no more denials are logged\n".clone_into(&mut line);
        }
        // A full disk must not take the network down.
        let _ = self.log.write_all(line.as_bytes());
    }
}

fn destination(address: Ipv4Addr, names: &[String]) -> Destination<'_> {
    Destination { address, is_host: is_host(address), names }
}

/// Whether one of this machine's interfaces has `address`. In doubt it does. Nothing is sent.
pub fn is_host(address: Ipv4Addr) -> bool {
    // The kernel accepts only a local address here. Unlike a trial `bind`, that holds under
    // `ip_nonlocal_bind`, and unlike a list made at start, it follows changes.
    let probe = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    probe.and_then(|probe| sockopt::set_ip_multicast_if(probe, &address))
        != Err(Errno::ADDRNOTAVAIL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gate(rule: &str) -> Gate {
        Gate::new(Policy::Only(vec![rule.parse().unwrap()]), Box::new(std::io::sink()))
    }

    #[test]
    fn a_listed_name_opens_its_addresses_until_newer_ones_push_them_out() {
        let mut gate = gate("*.example:443");
        let at = |port| SocketAddrV4::new(Ipv4Addr::new(1, 2, 3, 4), port);
        assert_eq!(gate.admit("TCP", at(443)), None);
        assert!(gate.admit_answer("a.example", *at(0).ip()));
        assert_eq!(gate.admit("TCP", at(443)), Some(at(443)));
        assert_eq!(gate.admit("TCP", at(80)), None);

        for index in 0..MAX_RESOLVED {
            assert!(gate.admit_answer(&format!("n{index}.example"), Ipv4Addr::new(1, 2, 3, 5)));
        }
        assert_eq!(gate.admit("TCP", at(443)), None);
        assert_eq!(gate.names.values().flatten().count(), MAX_RESOLVED);
    }

    #[test]
    fn the_hosts_own_addresses_are_recognized() {
        assert!(is_host(Ipv4Addr::LOCALHOST));
        assert!(!is_host(Ipv4Addr::new(1, 2, 3, 4)));
    }
}
