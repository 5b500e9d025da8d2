//! Applies the policy: gathers the facts it needs, remembers what names resolved to, and logs refusals.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::denial_log::DenialLog;
use crate::policy::{Destination, Policy, on_host};

const MAX_RESOLVED: usize = 4096;

pub(crate) struct Firewall {
    policy: Policy,
    /// The names that the guest has resolved to each address, oldest first.
    names: HashMap<Ipv4Addr, Vec<String>>,
    /// One element for each name in `names`, oldest first.
    resolved: VecDeque<Ipv4Addr>,
    pub log: DenialLog,
}

impl Firewall {
    pub fn new(policy: Policy, log: Box<dyn Write>) -> Self {
        Self { policy, names: HashMap::new(), resolved: VecDeque::new(), log: DenialLog::new(log) }
    }

    /// Closes the addresses that look-ups opened. The log's limits are the VM's, so they go on.
    pub fn forget_resolved_names(&mut self) {
        self.names.clear();
        self.resolved.clear();
    }

    /// Where to connect for a guest that asked for `remote`, if it may.
    pub fn admit(&mut self, protocol: &str, remote: SocketAddrV4) -> Option<SocketAddrV4> {
        let target = on_host(remote);
        let names = self.names.get(target.ip()).map(Vec::as_slice).unwrap_or_default();
        let destination = destination(*target.ip(), names);
        if let Err(denial) = self.policy.check(destination, Some(target.port())) {
            self.log.record(format_args!("{protocol} to {target}"), denial);
            return None;
        }
        Some(target)
    }

    pub fn admit_name(&mut self, name: &str) -> bool {
        if let Err(denial) = self.policy.check_name(name) {
            self.log.record(format_args!("the name {name}"), denial);
            return false;
        }
        true
    }

    /// Whether the guest may learn that `name` is at `address`. If so, rules for the name now cover the address.
    pub fn admit_answer(&mut self, name: &str, address: Ipv4Addr) -> bool {
        if let Err(denial) = self.policy.check(destination(address, &[name.to_owned()]), None) {
            self.log.record(format_args!("the name {name} at {address}"), denial);
            return false;
        }
        let names = self.names.entry(address).or_default();
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
            self.resolved.push_back(address);
        }
        if self.resolved.len() > MAX_RESOLVED {
            self.forget_oldest_name();
        }
        true
    }

    fn forget_oldest_name(&mut self) {
        if let Some(address) = self.resolved.pop_front()
            && let Some(names) = self.names.get_mut(&address)
        {
            names.remove(0);
            if names.is_empty() {
                self.names.remove(&address);
            }
        }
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
    let accepted = probe.and_then(|probe| sockopt::set_ip_multicast_if(probe, &address));
    accepted != Err(Errno::ADDRNOTAVAIL)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn firewall(rule: &str) -> Firewall {
        Firewall::new(Policy::Only(vec![rule.parse().unwrap()]), Box::new(std::io::sink()))
    }

    #[test]
    fn a_listed_name_opens_its_addresses_until_newer_ones_push_them_out() {
        let mut firewall = firewall("*.example:443");
        let at = |port| SocketAddrV4::new(Ipv4Addr::new(1, 2, 3, 4), port);
        assert_eq!(firewall.admit("TCP", at(443)), None);
        assert!(firewall.admit_answer("a.example", *at(0).ip()));
        assert_eq!(firewall.admit("TCP", at(443)), Some(at(443)));
        assert_eq!(firewall.admit("TCP", at(80)), None);

        for index in 0..MAX_RESOLVED {
            assert!(firewall.admit_answer(&format!("n{index}.example"), Ipv4Addr::new(1, 2, 3, 5)));
        }
        assert_eq!(firewall.admit("TCP", at(443)), None);
        assert_eq!(firewall.names.values().flatten().count(), MAX_RESOLVED);
    }

    #[test]
    fn forgetting_names_closes_their_addresses() {
        let mut firewall = firewall("a.example");
        let address = SocketAddrV4::new(Ipv4Addr::new(1, 2, 3, 4), 443);
        assert!(firewall.admit_answer("a.example", *address.ip()));
        firewall.forget_resolved_names();
        assert_eq!(firewall.admit("TCP", address), None);
    }

    #[test]
    fn the_hosts_own_addresses_are_recognized() {
        assert!(is_host(Ipv4Addr::LOCALHOST));
        assert!(!is_host(Ipv4Addr::new(1, 2, 3, 4)));
    }
}
