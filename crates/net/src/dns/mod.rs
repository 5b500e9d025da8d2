//! The guest's name server, which passes the queries that the policy allows to the host's resolvers.

mod forwarder;
mod query;
mod stream;
mod upstream;

pub(crate) use forwarder::{Client, Forwarder, NAME_SERVER};
pub(crate) use query::Query;
pub(crate) use stream::DnsStream;
pub use upstream::parse_resolvers;
