//! Turns a client's network settings into a policy, or refuses them by name.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr};

use ramet_net::{Denial, Destination, Policy, Rule};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::extract::NothingElse;
use crate::settings::SettingNames;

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
    pub _rest: NothingElse,
}

/// New rules for a sandbox. Those that it leaves out are cleared.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    pub internet: Option<bool>,
    #[serde(flatten)]
    _rest: NothingElse,
}

/// The most network that the operator grants a sandbox.
#[derive(Clone, Copy)]
pub struct Offer<'a> {
    pub policy: Option<&'a Policy>,
    /// Whether one of the host's interfaces has an address.
    pub is_host: fn(Ipv4Addr) -> bool,
    pub names: &'a SettingNames,
}

impl Update {
    pub fn onto(self, network: Network) -> Network {
        Network {
            allow_out: self.allow_out.unwrap_or_default(),
            deny_out: self.deny_out.unwrap_or_default(),
            ..network
        }
    }
}

impl Network {
    /// Forgets the `allowOut` rules that a client could not get from this server.
    pub fn drop_rules_outside(&mut self, offer: Offer) {
        self.allow_out.retain(|text| text.parse().is_ok_and(|rule| offer.check(&rule).is_ok()));
    }

    /// `asked` is the client's word on internet access.
    pub fn policy(&self, asked: Option<bool>, offer: Offer) -> Result<Option<Policy>> {
        if self.expose_localhost_ports == Some(false) {
            return Err(Error::unsupported(
                "`exposeLocalhostPorts: false`: its proxy always reaches the guest's loopback",
            ));
        }
        let allowed = self.allow_out.iter().map(|text| {
            let rule = text.parse().map_err(|why| refusal("allowOut", why))?;
            offer.check(&rule).map(|()| rule)
        });
        let allowed = allowed.collect::<Result<Vec<Rule>>>()?;
        let denied = self.deny_out.iter().filter(|text| !is_ipv6(text)).map(|text| range(text));
        let denied = denied.collect::<Result<Vec<_>>>()?;
        if asked == Some(false) || denied.iter().any(|rule| rule.to_string() == EVERYTHING) {
            return Ok((!allowed.is_empty()).then_some(Policy::Only(allowed)));
        }
        // It would read as the only name allowed, and restrict nothing. E2B refuses it too.
        if let Some(name) = allowed.iter().find(|rule| rule.first_address().is_none()) {
            let why = format_args!("the name {name} needs {EVERYTHING} in `denyOut`");
            return Err(refusal("allowOut", why));
        }
        match offer.policy {
            None if asked == Some(true) => Err(offer.no_network("allow_internet_access")),
            offered => Ok(offered.map(|offered| offered.clone().without(denied, allowed))),
        }
    }
}

fn refusal(field: &str, why: impl Display) -> Error {
    Error::invalid(format_args!("`{field}`: {why}"))
}

/// Guests reach no such address, so a rule against one holds already.
fn is_ipv6(text: &str) -> bool {
    text.split_once('/').map_or(text, |(address, _)| address).parse::<Ipv6Addr>().is_ok()
}

/// A guest could get round a denied name by knowing its address.
fn range(text: &str) -> Result<Rule> {
    let rule: Rule = text.parse().map_err(|why| refusal("denyOut", why))?;
    let why = format_args!("{text:?} is a name, and only addresses can be denied");
    rule.first_address().map(|_| rule).ok_or_else(|| refusal("denyOut", why))
}

impl Offer<'_> {
    /// What is left of `held`, which another server granted. It is never more than `held`.
    pub fn narrow(&self, held: Policy) -> Option<Policy> {
        if self.covers(&held) {
            return Some(held);
        }
        let rules: Vec<_> = match held.listed() {
            Some(rules) => rules.iter().filter(|rule| self.check(rule).is_ok()).cloned().collect(),
            // It had the internet, so of the operator's list it keeps what is public.
            None => {
                let internet = Self { policy: Some(&Policy::Public), ..*self };
                let listed = self.policy?.listed()?.iter();
                listed.filter(|rule| internet.check(rule).is_ok()).cloned().collect()
            }
        };
        match held {
            _ if rules.is_empty() => None,
            Policy::Except { deny, unless, .. } => Some(Policy::Only(rules).without(deny, unless)),
            _ => Some(Policy::Only(rules)),
        }
    }

    /// Whether a client could get `held` from this server.
    fn covers(&self, held: &Policy) -> bool {
        self.policy.is_some_and(|offered| match held.listed() {
            Some(rules) => rules.iter().all(|rule| self.check(rule).is_ok()),
            None => offered.listed().is_none(),
        })
    }

    /// For the operator, listing a private address opens it. A client must not have that power.
    fn check(&self, rule: &Rule) -> Result<()> {
        let offered = self.policy.ok_or_else(|| self.no_network("allowOut"))?;
        // A rule opens a reserved range only by lying within it, and then so does its first address.
        let verdict = rule.first_address().map(|address| {
            let is_host = (self.is_host)(address);
            offered.check(Destination { address, is_host, names: &[] }, None)
        });
        let why = match (offered.listed(), verdict) {
            (Some(listed), _) if !listed.contains(rule) => {
                format!("not among this server's {} rules", self.names.allow_list)
            }
            (None, Some(Err(Denial::NotPublic(what)))) => {
                format!("{what}; sandboxes reach only public addresses")
            }
            _ => return Ok(()),
        };
        Err(refusal("allowOut", format_args!("{rule} is {why}")))
    }

    fn no_network(&self, field: &str) -> Error {
        Error::invalid(format_args!(
            "`{field}` needs a network, and this server gives none; start it with {}",
            self.names.internet
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use serde_json::{Value, json};

    use super::*;

    fn offer(policy: Option<&Policy>) -> Offer<'_> {
        static NAMES: LazyLock<SettingNames> = LazyLock::new(|| SettingNames {
            internet: "--net",
            allow_list: "--allow",
            ..SettingNames::default()
        });
        Offer { policy, is_host: |address| address == Ipv4Addr::new(93, 1, 2, 3), names: &NAMES }
    }

    fn policy(network: Value, asked: Option<bool>, offered: bool) -> Result<Option<Policy>> {
        let network: Network = crate::extract::parse(network.to_string().as_bytes())?;
        network.policy(asked, offer(offered.then_some(&Policy::Public)))
    }

    #[test]
    fn a_sandbox_gets_what_it_asked_for_within_what_the_operator_offers() {
        let rules = ["*.example.com", "93.0.0.0/8:443", EVERYTHING];
        let only = Some(Policy::Only(rules.map(|rule| rule.parse().unwrap()).into()));
        let list = |rule: &str| vec![rule.parse().unwrap()];
        let deny = list("93.0.0.0/8");
        let unless = list("93.4.5.6");
        let except = Some(Policy::Except { only: None, deny, unless });
        let lists = json!({ "denyOut": ["93.0.0.0/8", "::/0"], "allowOut": ["93.4.5.6"] });
        for (network, asked, offered, expected) in [
            (lists, None, true, except),
            (json!({ "denyOut": ["1.2.3.4/0"] }), None, true, None),
            (json!({}), None, false, None),
            (json!({}), None, true, Some(Policy::Public)),
            (json!({}), Some(false), true, None),
            (json!({ "denyOut": [EVERYTHING] }), Some(true), true, None),
            (json!({ "denyOut": ["93.0.0.0/8"] }), None, false, None),
            (json!({ "allowOut": ["93.4.5.6"] }), None, true, Some(Policy::Public)),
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
            (json!({ "denyOut": ["example.com"] }), true, "only addresses can be denied"),
            (json!({ "denyOut": [EVERYTHING, "1.2.3"] }), true, "not a network rule"),
            (json!({ "allowOut": ["example.com"] }), true, "needs 0.0.0.0/0"),
            (json!({ "dnsServers": [] }), true, "`dnsServers`"),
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
            Network { allow_out, ..Network::default() }.policy(internet, offer(Some(&offered)))
        };
        assert_eq!(ask(&[], Some(true)).unwrap(), Some(offered.clone()));
        assert_eq!(ask(&["a.example"], Some(false)).unwrap(), Some(list(&["a.example"])));
        assert!(ask(&["b.example"], None).unwrap_err().to_string().contains("--allow"));
    }

    #[test]
    fn a_sandbox_from_a_more_generous_server_is_recognized() {
        let rules = |text: &str| text.split(' ').map(|rule| rule.parse().unwrap()).collect();
        let only = |text| Policy::Only(rules(text));
        let narrowed = Policy::Public.without(rules("93.0.0.0/8"), Vec::new());
        for (offered, held, expected) in [
            (None, only("a.example"), false),
            (Some(Policy::Public), narrowed.clone(), true),
            (Some(Policy::Public), only("a.example 93.0.0.0/8"), true),
            (Some(Policy::Public), only("a.example 10.1.2.3"), false),
            (Some(only("a.example")), narrowed, false),
            (Some(only("a.example 10.1.2.3")), only("10.1.2.3"), true),
            (Some(only("a.example")), only("a.example b.example"), false),
        ] {
            assert_eq!(offer(offered.as_ref()).covers(&held), expected, "{offered:?} {held:?}");
        }
    }

    #[test]
    fn a_sandbox_from_a_more_generous_server_keeps_only_what_both_grant() {
        let rules = |text: &str| text.split(' ').map(|rule| rule.parse().unwrap()).collect();
        let only = |text| Some(Policy::Only(rules(text)));
        let less_a_range = |policy: Option<Policy>| {
            policy.map(|policy| policy.without(rules("93.0.0.0/8"), rules("93.4.5.6")))
        };
        let public = || Some(Policy::Public);
        for (offered, held, expected) in [
            (None, public(), None),
            (None, only("a.example"), None),
            (public(), less_a_range(public()), less_a_range(public())),
            (public(), only("a.example 10.1.2.3"), only("a.example")),
            (only("a.example 10.1.2.3"), public(), only("a.example")),
            (only("a.example"), less_a_range(public()), less_a_range(only("a.example"))),
            (only("a.example c.example"), only("a.example b.example"), only("a.example")),
            (only("a.example"), only("b.example"), None),
        ] {
            let found = offer(offered.as_ref()).narrow(held.clone().unwrap());
            assert_eq!(found, expected, "{offered:?} {held:?}");
        }
    }

    #[test]
    fn a_client_cannot_open_the_host_or_its_private_networks() {
        for rule in ["127.0.0.1:22", "10.0.2.2", "192.168.7.7/16", "169.254.169.254", "93.1.2.3"] {
            let refusal = policy(json!({ "allowOut": [rule] }), Some(false), true).unwrap_err();
            assert!(refusal.to_string().contains("only public addresses"), "{rule}");
        }
    }
}
