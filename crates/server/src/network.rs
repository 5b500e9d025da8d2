//! Turns a client's network settings into a policy, or refuses them by name.

use std::fmt::Display;
use std::net::{Ipv4Addr, UdpSocket};

use ramet_net::{Denial, Destination, Policy, Rule};
use serde::{Deserialize, Serialize};

use crate::extract::NothingElse;
use crate::{Error, Result};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    /// Whether its ports open without a token.
    pub allow_public_traffic: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny_out: Vec<String>,
    /// The `Host` that its ports see, where `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose_localhost_ports: Option<bool>,
    #[serde(flatten, skip_serializing)]
    _rest: NothingElse,
}

impl Network {
    /// `asked` is the client's word on internet access, and `offered` the operator's.
    pub fn policy(
        &self,
        asked: Option<bool>,
        offered: Option<&Policy>,
        is_host: impl Fn(Ipv4Addr) -> bool,
    ) -> Result<Option<Policy>> {
        if self.expose_localhost_ports == Some(false) {
            return Err(Error::unsupported(
                "`exposeLocalhostPorts: false`: its proxy always reaches the guest's loopback",
            ));
        }
        let no_network = |field: &str| {
            Error::invalid(format_args!(
                "`{field}` needs a network, and this server gives none; start it with --net"
            ))
        };
        let rules = self
            .allow_out
            .iter()
            .map(|text| within(offered.ok_or_else(|| no_network("allowOut"))?, text, &is_host));
        let rules = rules.collect::<Result<Vec<_>>>()?;
        if asked == Some(false) || self.deny_out.iter().any(|rule| rule == EVERYTHING) {
            return Ok((!rules.is_empty()).then_some(Policy::Only(rules)));
        }
        match (offered, self.deny_out.first()) {
            (None, _) if asked == Some(true) => Err(no_network("allow_internet_access")),
            (Some(_), Some(rule)) => Err(Error::unsupported(format_args!(
                "the `denyOut` rule {rule:?}; deny {EVERYTHING}, and list the rest in `allowOut`"
            ))),
            _ => Ok(offered.cloned()),
        }
    }
}

/// On the command line, listing a private address opens it. A client must not have that power.
fn within(offered: &Policy, text: &str, is_host: impl Fn(Ipv4Addr) -> bool) -> Result<Rule> {
    let refuse = |why: &dyn Display| Error::invalid(format_args!("`allowOut`: {why}"));
    let rule: Rule = text.parse().map_err(|why| refuse(&why))?;
    if let Policy::Only(listed) = offered {
        let unlisted =
            || refuse(&format_args!("{text:?} is not among this server's --allow rules"));
        return listed.contains(&rule).then_some(rule).ok_or_else(unlisted);
    }
    // A rule opens a reserved range only by lying within it, and then so does its first address.
    let canonical = String::from(rule.clone());
    let Some(Ok(address)) = canonical.split(['/', ':']).next().map(str::parse) else {
        return Ok(rule);
    };
    match offered.check(Destination { address, is_host: is_host(address), names: &[] }, None) {
        Err(Denial::NotPublic(what)) => {
            Err(refuse(&format_args!("{text:?} is {what}; sandboxes reach only public addresses")))
        }
        _ => Ok(rule),
    }
}

/// Only an address of this machine can be bound. Nothing is sent.
pub fn is_host(address: Ipv4Addr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn policy(network: Value, asked: Option<bool>, offered: bool) -> Result<Option<Policy>> {
        let network: Network = crate::extract::parse(network.to_string().as_bytes())?;
        network.policy(asked, offered.then_some(&Policy::Public), |address| {
            address == Ipv4Addr::new(93, 1, 2, 3)
        })
    }

    #[test]
    fn a_sandbox_gets_what_it_asked_for_within_what_the_operator_offers() {
        let rules = ["*.example.com", "93.0.0.0/8:443", EVERYTHING];
        let only = Some(Policy::Only(rules.map(|rule| rule.parse().unwrap()).into()));
        for (network, asked, offered, expected) in [
            (json!({}), None, false, None),
            (json!({}), None, true, Some(Policy::Public)),
            (json!({}), Some(false), true, None),
            (json!({ "denyOut": [EVERYTHING] }), Some(true), true, None),
            (json!({ "denyOut": ["93.0.0.0/8"] }), None, false, None),
            (json!({ "allowOut": rules }), None, true, Some(Policy::Public)),
            (json!({ "allowOut": rules }), Some(false), true, only.clone()),
            (json!({ "allowOut": rules, "denyOut": [EVERYTHING] }), None, true, only),
        ] {
            assert_eq!(policy(network.clone(), asked, offered).unwrap(), expected, "{network}");
        }
    }

    #[test]
    fn a_rule_that_would_not_be_kept_is_refused_by_name() {
        for (network, offered, cause) in [
            (json!({}), false, "--net"),
            (json!({ "allowOut": ["example.com"] }), false, "`allowOut` needs"),
            (json!({ "denyOut": ["93.0.0.0/8"] }), true, "`denyOut`"),
            (json!({ "rules": { "example.com": [] } }), true, "`rules`"),
            (json!({ "egressProxy": { "address": "x" } }), true, "`egressProxy`"),
            (json!({ "exposeLocalhostPorts": false }), true, "`exposeLocalhostPorts"),
            (json!({ "allowOut": ["http://x/"] }), true, "not a network rule"),
        ] {
            let refusal = policy(network, Some(true), offered).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }

    #[test]
    fn a_client_can_only_narrow_the_operators_list() {
        let list =
            |rules: &[&str]| Policy::Only(rules.iter().map(|it| it.parse().unwrap()).collect());
        let offered = list(&["a.example", "10.1.0.0/16"]);
        let ask = |rules: &[&str], internet| {
            let allow_out = rules.iter().map(ToString::to_string).collect();
            Network { allow_out, ..Network::default() }.policy(internet, Some(&offered), |_| false)
        };
        assert_eq!(ask(&[], Some(true)).unwrap(), Some(offered.clone()));
        assert_eq!(ask(&["a.example"], Some(false)).unwrap(), Some(list(&["a.example"])));
        assert!(ask(&["b.example"], None).unwrap_err().to_string().contains("--allow"));
    }

    #[test]
    fn a_client_cannot_open_the_host_or_its_private_networks() {
        for rule in ["127.0.0.1:22", "10.0.2.2", "192.168.7.7/16", "169.254.169.254", "93.1.2.3"] {
            let refusal = policy(json!({ "allowOut": [rule] }), Some(false), true).unwrap_err();
            assert!(refusal.to_string().contains("only public addresses"), "{rule}");
        }
    }
}
