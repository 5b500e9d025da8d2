//! The guest's queries that are in flight, from their arrival by UDP or TCP until their reply.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use mio::Token;
use ramet_protocol::link::GATEWAY;
use simple_dns::RCODE;

use super::query::{Query, is_truncated};
use super::upstream::Upstream;
use crate::context::Context;

pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
const MAX_LOOKUPS: usize = 128;
const RESOLVER_TIMEOUT: Duration = Duration::from_secs(2);

/// Where a reply goes.
#[derive(Clone, Copy)]
pub(crate) enum Client {
    Udp { guest_port: u16 },
    Tcp(Token),
}

pub(crate) struct Forwarder {
    resolvers: Vec<SocketAddr>,
    lookups: HashMap<Token, Lookup>,
    /// For TCP to deliver. A connection has at most one here.
    pub tcp_replies: Vec<(Token, Vec<u8>)>,
}

struct Lookup {
    upstream: Upstream,
    client: Client,
    query: Query,
    /// An index into the resolvers.
    resolver: usize,
    deadline: Instant,
}

impl Forwarder {
    pub fn new(resolvers: Vec<SocketAddr>) -> Self {
        Self { resolvers, lookups: HashMap::new(), tcp_replies: Vec::new() }
    }

    pub fn on_query(&mut self, query: Query, client: Client, context: &mut Context) {
        match query.answer_locally(&mut context.firewall) {
            Some(reply) => self.reply(&query, client, reply, context),
            None => self.ask(query, client, 0, context),
        }
    }

    /// Sends the query to the first resolver that takes it, starting from number `first`.
    fn ask(&mut self, query: Query, client: Client, first: usize, context: &mut Context) {
        if self.lookups.len() < MAX_LOOKUPS {
            let message = query.for_upstream();
            for (resolver, &address) in self.resolvers.iter().enumerate().skip(first) {
                if let Ok((upstream, token)) = Upstream::by_udp(address, &message, context) {
                    let deadline = Instant::now() + RESOLVER_TIMEOUT;
                    let lookup = Lookup { upstream, client, query, resolver, deadline };
                    self.lookups.insert(token, lookup);
                    return;
                }
            }
        }
        self.reply(&query, client, query.reply(RCODE::ServerFailure, &[]), context);
    }

    fn ask_next(&mut self, lookup: Lookup, context: &mut Context) {
        self.ask(lookup.query, lookup.client, lookup.resolver + 1, context);
    }

    /// For an answer that did not fit in a datagram.
    fn ask_by_tcp(&mut self, lookup: Lookup, context: &mut Context) {
        let resolver = self.resolvers[lookup.resolver];
        match Upstream::by_tcp(resolver, &lookup.query.for_upstream(), context) {
            Ok((upstream, token)) => {
                let deadline = Instant::now() + RESOLVER_TIMEOUT;
                self.lookups.insert(token, Lookup { upstream, deadline, ..lookup });
            }
            Err(_) => self.ask_next(lookup, context),
        }
    }

    fn reply(&mut self, query: &Query, client: Client, reply: Vec<u8>, context: &mut Context) {
        match client {
            Client::Udp { guest_port } => {
                context.link.send_udp(NAME_SERVER, guest_port, &query.fit_in_datagram(reply))
            }
            Client::Tcp(token) => self.tcp_replies.push((token, reply)),
        }
    }

    pub fn on_ready(&mut self, token: Token, context: &mut Context, buffer: &mut [u8]) {
        let Some(mut lookup) = self.lookups.remove(&token) else { return };
        let by_udp = matches!(lookup.upstream, Upstream::Udp(_));
        match lookup.upstream.response(buffer) {
            Ok(response) if by_udp && is_truncated(response) => self.ask_by_tcp(lookup, context),
            Ok(response) => match lookup.query.relay(response, &mut context.firewall) {
                Some(reply) => self.reply(&lookup.query, lookup.client, reply, context),
                None => self.ask_next(lookup, context),
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.lookups.insert(token, lookup);
            }
            Err(_) => self.ask_next(lookup, context),
        }
    }

    /// Gives up on silent resolvers, and says how soon to be called again.
    pub fn expire(&mut self, context: &mut Context) -> Option<Duration> {
        let now = Instant::now();
        let late: Vec<_> = self.lookups.extract_if(|_, lookup| lookup.deadline <= now).collect();
        for (_, lookup) in late {
            self.ask_next(lookup, context);
        }
        if !self.tcp_replies.is_empty() {
            return Some(Duration::ZERO);
        }
        self.lookups.values().map(|lookup| lookup.deadline - now).min()
    }
}
