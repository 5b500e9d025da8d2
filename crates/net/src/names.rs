//! The guest's questions that are in flight, from their arrival by UDP or TCP until their reply.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use mio::Token;
use simple_dns::RCODE;

use crate::GATEWAY;
use crate::dns::{Query, is_truncated};
use crate::stack::Context;
use crate::upstream::Upstream;

pub(crate) const NAME_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
const MAX_LOOKUPS: usize = 128;
const RESOLVER_PATIENCE: Duration = Duration::from_secs(2);

/// Where a reply goes.
#[derive(Clone, Copy)]
pub(crate) enum Asker {
    Datagram { guest_port: u16 },
    Connection(Token),
}

pub(crate) struct Names {
    resolvers: Vec<SocketAddr>,
    lookups: HashMap<Token, Lookup>,
    /// For TCP to deliver. A connection has at most one here.
    pub replies: Vec<(Token, Vec<u8>)>,
}

struct Lookup {
    upstream: Upstream,
    asker: Asker,
    query: Query,
    resolver: usize,
    deadline: Instant,
}

impl Names {
    pub fn new(resolvers: Vec<SocketAddr>) -> Self {
        Self { resolvers, lookups: HashMap::new(), replies: Vec::new() }
    }

    pub fn forget(&mut self) {
        self.lookups.clear();
        self.replies.clear();
    }

    pub fn on_query(&mut self, query: Query, asker: Asker, context: &mut Context) {
        match query.answer_locally(&mut context.gate) {
            Some(reply) => self.reply(&query, asker, reply, context),
            None => self.ask(query, asker, 0, context),
        }
    }

    /// Puts the question to the first resolver that takes it, starting from number `first`.
    fn ask(&mut self, query: Query, asker: Asker, first: usize, context: &mut Context) {
        if self.lookups.len() < MAX_LOOKUPS {
            for (resolver, &address) in self.resolvers.iter().enumerate().skip(first) {
                if let Ok((upstream, token)) = Upstream::by_udp(address, &query.upstream(), context)
                {
                    let deadline = Instant::now() + RESOLVER_PATIENCE;
                    self.lookups
                        .insert(token, Lookup { upstream, asker, query, resolver, deadline });
                    return;
                }
            }
        }
        self.reply(&query, asker, query.reply(RCODE::ServerFailure, &[]), context);
    }

    fn ask_next(&mut self, lookup: Lookup, context: &mut Context) {
        self.ask(lookup.query, lookup.asker, lookup.resolver + 1, context);
    }

    /// For an answer that did not fit in a datagram.
    fn ask_by_tcp(&mut self, lookup: Lookup, context: &mut Context) {
        match Upstream::by_tcp(self.resolvers[lookup.resolver], &lookup.query.upstream(), context) {
            Ok((upstream, token)) => {
                let deadline = Instant::now() + RESOLVER_PATIENCE;
                self.lookups.insert(token, Lookup { upstream, deadline, ..lookup });
            }
            Err(_) => self.ask_next(lookup, context),
        }
    }

    fn reply(&mut self, query: &Query, asker: Asker, reply: Vec<u8>, context: &mut Context) {
        match asker {
            Asker::Datagram { guest_port } => {
                context.link.send_udp(NAME_SERVER, guest_port, &query.for_datagram(reply))
            }
            Asker::Connection(token) => self.replies.push((token, reply)),
        }
    }

    pub fn on_ready(&mut self, token: Token, context: &mut Context, buffer: &mut [u8]) {
        let Some(mut lookup) = self.lookups.remove(&token) else { return };
        let by_udp = matches!(lookup.upstream, Upstream::Datagram(_));
        match lookup.upstream.response(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                _ = self.lookups.insert(token, lookup)
            }
            Ok(response) if by_udp && is_truncated(response) => self.ask_by_tcp(lookup, context),
            response => {
                match response.ok().and_then(|bytes| lookup.query.relay(bytes, &mut context.gate)) {
                    Some(reply) => self.reply(&lookup.query, lookup.asker, reply, context),
                    None => self.ask_next(lookup, context),
                }
            }
        }
    }

    /// Gives up on silent resolvers, and says how soon to be called again.
    pub fn expire(&mut self, context: &mut Context) -> Option<Duration> {
        let now = Instant::now();
        let late: Vec<_> = self.lookups.extract_if(|_, lookup| lookup.deadline <= now).collect();
        late.into_iter().for_each(|(_, lookup)| self.ask_next(lookup, context));
        let undelivered = (!self.replies.is_empty()).then_some(now);
        let deadlines = self.lookups.values().map(|lookup| lookup.deadline).chain(undelivered);
        deadlines.min().map(|deadline| deadline - now)
    }
}
