//! What a guest may reach, as pure functions of the rules and a destination.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use ramet_protocol::link::GATEWAY;
use serde::{Deserialize, Serialize};

use crate::rule::{Rule, Target};

const fn range(octets: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix)
}

/// The ranges that are not public.
const RESERVED: [(Ipv4Net, &str); 15] = [
    (range([169, 254, 169, 254], 32), "a metadata service"),
    (range([168, 63, 129, 16], 32), "a metadata service"),
    (range([100, 100, 100, 200], 32), "a metadata service"),
    (range([127, 0, 0, 0], 8), "the host's loopback"),
    (range([10, 0, 0, 0], 8), "private"),
    (range([172, 16, 0, 0], 12), "private"),
    (range([192, 168, 0, 0], 16), "private"),
    (range([100, 64, 0, 0], 10), "private"),
    (range([169, 254, 0, 0], 16), "link-local"),
    (range([192, 0, 0, 0], 24), "reserved"),
    (range([192, 0, 2, 0], 24), "reserved"),
    (range([192, 88, 99, 0], 24), "reserved"),
    (range([198, 18, 0, 0], 15), "reserved"),
    (range([198, 51, 100, 0], 24), "reserved"),
    (range([203, 0, 113, 0], 24), "reserved"),
];

/// No rule opens these: Linux takes 0.0.0.0 for itself, and the rest is multicast, broadcast or unassigned.
const UNROUTABLE: [Ipv4Net; 2] = [range([0, 0, 0, 0], 8), range([224, 0, 0, 0], 3)];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    /// Every name, and every public address.
    Public,
    /// Only what the rules list.
    Only(Vec<Rule>),
    /// One of the others, less the addresses that `deny` lists and `unless` does not.
    Except {
        /// The rules of [`Self::Only`], or none for [`Self::Public`].
        only: Option<Vec<Rule>>,
        deny: Vec<Rule>,
        unless: Vec<Rule>,
    },
}

/// An address, with the facts about it that a decision needs.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    pub address: Ipv4Addr,
    /// Whether one of the host's interfaces has it.
    pub is_host: bool,
    /// The names, in lower case, that this VM resolved to it.
    pub names: &'a [String],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("the address is {0}; list it with --allow to reach it")]
    NotPublic(&'static str),
    #[error("no --allow rule lists it")]
    NotListed,
    #[error("it is not a unicast address")]
    Unroutable,
    #[error("a deny rule lists it")]
    Denied,
}

impl Policy {
    /// Takes addresses away, and never adds one: `unless` only makes exceptions to `deny`.
    /// It replaces what an earlier call took.
    #[must_use]
    pub fn without(self, deny: Vec<Rule>, unless: Vec<Rule>) -> Self {
        match self.listed().map(Vec::from) {
            only if deny.is_empty() => only.map_or(Self::Public, Self::Only),
            only => Self::Except { only, deny, unless },
        }
    }

    /// The rules outside which nothing is allowed, if it has such.
    pub fn listed(&self) -> Option<&[Rule]> {
        match self {
            Self::Public => None,
            Self::Only(rules) => Some(rules),
            Self::Except { only, .. } => only.as_deref(),
        }
    }

    /// Whether the guest may look up `name`, given in lower case with no final dot.
    pub fn check_name(&self, name: &str) -> Result<(), Denial> {
        match self.listed() {
            Some(rules) if !rules.iter().any(|rule| rule.target.names(name)) => {
                Err(Denial::NotListed)
            }
            _ => Ok(()),
        }
    }

    /// Whether the guest may reach `to` on `port`, or with no port given, on any port at all.
    pub fn check(&self, to: Destination, port: Option<u16>) -> Result<(), Denial> {
        if UNROUTABLE.iter().any(|range| range.contains(&to.address)) {
            return Err(Denial::Unroutable);
        }
        let reserved = RESERVED.iter().copied().find(|(range, _)| range.contains(&to.address));
        let reserved = reserved.or(to.is_host.then(|| (to.address.into(), "the host's own")));
        let opens = |rule: &Rule| {
            let on_port = rule.port.zip(port).is_none_or(|(listed, port)| listed == port);
            on_port
                && match (&rule.target, reserved) {
                    // Someone who writes 0.0.0.0/0:443 means the internet, not the metadata service.
                    (Target::Range(range), Some((reserved, _))) => {
                        range.contains(&to.address) && reserved.contains(range)
                    }
                    (Target::Range(range), None) => range.contains(&to.address),
                    // Whoever controls a name could point it anywhere.
                    (_, Some(_)) => false,
                    (target, None) => to.names.iter().any(|name| target.names(name)),
                }
        };
        if let Self::Except { deny, unless, .. } = self
            && deny.iter().any(|rule| rule.closes(to.address, port))
            && !unless.iter().any(opens)
        {
            return Err(Denial::Denied);
        }
        match (self.listed(), reserved) {
            (Some(rules), _) if rules.iter().any(opens) => Ok(()),
            (_, Some((_, what))) => Err(Denial::NotPublic(what)),
            (Some(_), None) => Err(Denial::NotListed),
            (None, None) => Ok(()),
        }
    }
}

/// The host's spelling of an address that the guest used.
pub(crate) fn on_host(remote: SocketAddrV4) -> SocketAddrV4 {
    if *remote.ip() == GATEWAY {
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, remote.port())
    } else {
        remote
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(rules: &str) -> Policy {
        if rules.is_empty() {
            Policy::Public
        } else {
            Policy::Only(rules.split(' ').map(|rule| rule.parse().unwrap()).collect())
        }
    }

    fn allows(rules: &str, to: &str, name: &str, is_host: bool) -> bool {
        let to = on_host(to.parse().unwrap());
        policy(rules)
            .check(
                Destination { address: *to.ip(), is_host, names: &[name.to_owned()] },
                Some(to.port()),
            )
            .is_ok()
    }

    #[test]
    fn the_default_policy_allows_public_addresses_only() {
        for address in [
            "1.1.1.1",
            "9.255.255.255",
            "11.0.0.0",
            "172.15.255.255",
            "172.32.0.0",
            "100.128.0.0",
            "223.255.255.255",
        ] {
            assert!(allows("", &format!("{address}:80"), "", false), "{address}");
            assert!(!allows("", &format!("{address}:80"), "", true), "{address} as the host's own");
        }
        let others = "0.0.0.0 0.1.2.3 127.0.0.1 127.9.9.9 10.0.2.2 10.255.0.1 172.16.0.1 \
            172.31.255.255 192.168.1.1 100.64.0.1 169.254.0.1 169.254.169.254 168.63.129.16 \
            100.100.100.200 192.0.0.192 198.19.0.1 224.0.0.1 240.0.0.1 255.255.255.255";
        for address in others.split(' ') {
            assert!(!allows("", &format!("{address}:80"), "a.example", false), "{address}");
        }
    }

    #[test]
    fn rules_allow_only_what_they_list() {
        for (rules, to, name, allowed) in [
            ("1.2.3.0/24", "1.2.3.4:80", "", true),
            ("1.2.3.0/24", "1.2.4.4:80", "", false),
            ("1.2.3.4:443", "1.2.3.4:443", "", true),
            ("1.2.3.4:443", "1.2.3.4:80", "", false),
            ("10.1.0.0/16", "10.1.2.3:22", "", true),
            ("10.0.0.0/8", "10.0.2.2:22", "", false),
            ("127.0.0.1:5000", "10.0.2.2:5000", "", true),
            ("0.0.0.0/0", "8.8.8.8:53", "", true),
            ("0.0.0.0/0", "192.168.0.1:80", "", false),
            ("0.0.0.0/8", "0.0.0.0:80", "", false),
            ("169.254.0.0/16", "169.254.169.254:80", "", false),
            ("169.254.169.254", "169.254.169.254:80", "", true),
            ("A.Example.", "1.2.3.4:80", "a.example", true),
            ("a.example", "1.2.3.4:80", "b.example", false),
            ("a.example:443", "1.2.3.4:80", "a.example", false),
            ("a.example:443 b.example:80", "1.2.3.4:80", "a.example", false),
            ("a.example", "10.0.0.1:80", "a.example", false),
            ("a.example 10.0.0.1", "10.0.0.1:80", "a.example", true),
            ("*.a.example", "1.2.3.4:80", "x.y.a.example", true),
            ("*.a.example", "1.2.3.4:80", "a.example", false),
            ("*.a.example", "1.2.3.4:80", "evil-a.example", false),
        ] {
            assert_eq!(allows(rules, to, name, false), allowed, "{rules} for {to} ({name})");
        }
    }

    #[test]
    fn deny_rules_take_addresses_away_and_their_exceptions_add_none() {
        let rules =
            |text: &str| text.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        for (granted, deny, unless, to, port, allowed) in [
            ("", "1.2.3.0/24", "", "1.2.3.4", Some(80), false),
            ("", "1.2.3.0/24", "", "1.2.3.4", None, false),
            ("", "1.2.3.0/24", "", "1.2.4.4", Some(80), true),
            ("", "1.2.3.0/24", "", "10.0.0.1", Some(80), false),
            ("", "1.2.3.4:25", "", "1.2.3.4", Some(25), false),
            ("", "1.2.3.4:25", "", "1.2.3.4", Some(80), true),
            ("", "1.2.3.4:25", "", "1.2.3.4", None, true),
            ("", "1.2.3.0/24", "1.2.3.4:443", "1.2.3.4", Some(443), true),
            ("", "1.2.3.0/24", "1.2.3.4:443", "1.2.3.4", None, true),
            ("", "1.2.3.0/24", "1.2.3.4:443", "1.2.3.4", Some(80), false),
            ("", "10.0.0.0/8", "10.0.0.1", "10.0.0.1", Some(80), false),
            ("1.2.3.4", "1.2.0.0/16", "1.2.3.0/24", "1.2.3.4", Some(80), true),
            ("1.2.3.4", "1.2.0.0/16", "1.2.3.0/24", "1.2.3.5", Some(80), false),
            ("a.example", "1.2.3.4", "", "1.2.3.4", Some(80), false),
            ("a.example", "1.2.3.4", "", "1.2.3.5", Some(80), true),
            ("10.1.0.0/16", "8.0.0.0/5", "", "10.1.2.3", Some(80), false),
            ("127.0.0.1", "127.0.0.0/8", "", "127.0.0.1", Some(80), false),
            ("127.0.0.1", "10.0.2.2", "", "127.0.0.1", Some(80), false),
            ("127.0.0.1", "10.0.2.3", "", "127.0.0.1", Some(80), true),
        ] {
            let policy = policy(granted).without(rules(deny), rules(unless));
            let names = &["a.example".to_owned()];
            let place = Destination { address: to.parse().unwrap(), is_host: false, names };
            assert_eq!(policy.check(place, port).is_ok(), allowed, "{policy:?} for {to} {port:?}");
            assert_eq!(policy.check_name("b.example").is_ok(), granted.is_empty());
        }
    }

    #[test]
    fn the_hosts_public_address_must_be_listed_exactly() {
        assert!(allows("1.2.3.4", "1.2.3.4:80", "", true));
        assert!(!allows("1.2.3.0/24", "1.2.3.4:80", "", true));
        assert!(!allows("a.example", "1.2.3.4:80", "a.example", true));
    }

    #[test]
    fn unlisted_names_are_not_resolved() {
        assert_eq!(policy("").check_name("a.example"), Ok(()));
        assert_eq!(policy("*.example:443").check_name("a.example"), Ok(()));
        assert_eq!(policy("b.example 0.0.0.0/0").check_name("a.example"), Err(Denial::NotListed));
    }

    #[test]
    fn a_policy_is_stored_as_its_rules_text() {
        let policy = policy("*.a.example:443 10.1.2.3/8");
        let json = serde_json::to_string(&policy).unwrap();
        assert_eq!(json, r#"{"only":["*.a.example:443","10.0.0.0/8"]}"#);
        assert_eq!(serde_json::from_str::<Policy>(&json).unwrap(), policy);
    }
}
