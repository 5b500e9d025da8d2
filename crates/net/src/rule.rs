//! One rule of a policy, and its written form.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use ramet_protocol::link::GATEWAY;
use serde::{Deserialize, Serialize};

/// `NAME`, `*.NAME`, `ADDRESS` or `CIDR`, with an optional `:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    pub(crate) target: Target,
    pub(crate) port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Name(String),
    /// Holds the suffix with its leading dot.
    Subdomains(String),
    Range(Ipv4Net),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{rule:?} is not a network rule: {problem}")]
pub struct ParseRuleError {
    rule: String,
    problem: &'static str,
}

impl Rule {
    /// Where its range starts. A rule for names has none.
    pub fn first_address(&self) -> Option<Ipv4Addr> {
        self.target.range().map(|range| range.network())
    }

    /// As a deny rule. With no port given, whether it closes all of them.
    pub(crate) fn closes(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        // Whoever wrote it may have had the guest's name for the host in mind.
        let for_guest = if address == Ipv4Addr::LOCALHOST { GATEWAY } else { address };
        let covers = |range: Ipv4Net| range.contains(&address) || range.contains(&for_guest);
        self.port.is_none_or(|listed| Some(listed) == port)
            && self.target.range().is_some_and(covers)
    }
}

impl Target {
    fn range(&self) -> Option<Ipv4Net> {
        if let Self::Range(range) = self { Some(*range) } else { None }
    }

    pub fn names(&self, name: &str) -> bool {
        match self {
            Self::Name(listed) => name == listed,
            Self::Subdomains(suffix) => name.ends_with(suffix),
            Self::Range(_) => false,
        }
    }
}

impl FromStr for Rule {
    type Err = ParseRuleError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let refuse = |problem| ParseRuleError { rule: text.to_owned(), problem };
        if text.matches(':').count() > 1 {
            return Err(refuse("guests have IPv4 only, so give a name or an IPv4 range"));
        }
        let (target, port) = match text.split_once(':') {
            Some((target, port)) => match port.parse() {
                Ok(port @ 1..) => (target, Some(port)),
                _ => {
                    let problem =
                        "write the port as a number from 1 to 65535, with no scheme or path";
                    return Err(refuse(problem));
                }
            },
            None => (text, None),
        };
        let range = target.parse().or_else(|_| target.parse::<IpAddr>().map(IpNet::from));
        if let Ok(IpNet::V4(range)) = range {
            return Ok(Self { target: Target::Range(range.trunc()), port });
        }
        let name = target.strip_suffix('.').unwrap_or(target).to_ascii_lowercase();
        let domain = name.strip_prefix("*.").unwrap_or(&name);
        // A final label that starts with a digit is an address in one of inet_aton's spellings.
        let last_label = domain.rsplit('.').next().unwrap_or_default();
        if !is_name(domain) || last_label.starts_with(|c: char| c.is_ascii_digit()) {
            return Err(refuse("write NAME, *.NAME, ADDRESS or CIDR, with an optional :PORT"));
        }
        let target = if domain == name {
            Target::Name(name)
        } else {
            Target::Subdomains(format!(".{domain}"))
        };
        Ok(Self { target, port })
    }
}

pub(crate) fn is_label(label: &[u8]) -> bool {
    (1..=63).contains(&label.len())
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte))
}

fn is_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(|label| is_label(label.as_bytes()))
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.target {
            Target::Name(name) => write!(f, "{name}")?,
            Target::Subdomains(suffix) => write!(f, "*{suffix}")?,
            Target::Range(range) => write!(f, "{range}")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for Rule {
    type Error = ParseRuleError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_rules_and_other_spellings_of_addresses_are_refused() {
        for text in [
            "",
            "*",
            "*.",
            "a.*.b",
            "a..b",
            "a b",
            "a:0",
            "a:65536",
            "a:",
            "https://a.example",
            "1.2.3.4/33",
            "127.1",
            "0x7f000001",
            "2130706433",
            "::1",
            "::ffff:127.0.0.1",
            "[::1]:80",
            "fd00::/8",
        ] {
            assert!(text.parse::<Rule>().is_err(), "{text:?}");
        }
    }
}
