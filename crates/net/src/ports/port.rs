//! One published port, and its written form.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ramet_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// A TCP port of this machine that leads to a port on a guest's loopback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Where to listen. Port 0 picks a free one.
    pub host: SocketAddr,
    /// Where connections go.
    pub guest: u16,
}

impl FromStr for Port {
    type Err = Error;

    /// `[ADDR:]HOST:GUEST`, where the address is 127.0.0.1 unless it is given.
    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (host, guest) = text.strip_suffix("/tcp").unwrap_or(text).rsplit_once(':')?;
            let on_loopback = |port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port);
            let host = host.parse().map(on_loopback).ok().or_else(|| host.parse().ok())?;
            Some(Self { host, guest: guest.parse().ok().filter(|port| *port != 0)? })
        };
        parse().ok_or_else(|| {
            Error::invalid(format_args!(
                "{text:?} is not [ADDR:]HOST:GUEST, like 8080:80; only TCP ports can be published"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_given() {
        for (text, host) in [
            ("0:80", "127.0.0.1:0"),
            ("8080:80/tcp", "127.0.0.1:8080"),
            ("0.0.0.0:1:80", "0.0.0.0:1"),
            ("[::1]:1:80", "[::1]:1"),
        ] {
            assert_eq!(
                text.parse::<Port>().unwrap(),
                Port { host: host.parse().unwrap(), guest: 80 }
            );
        }
        for text in ["80", ":80", "80:0", "1:2/udp", "65536:80", "name:1:2"] {
            assert!(text.parse::<Port>().is_err(), "{text}");
        }
    }
}
