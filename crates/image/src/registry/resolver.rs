//! Finds a registry's addresses.

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use crate::name_service;
use crate::reference::is_localhost;

/// The system's resolver, except that a name such as `registry.localhost` never reaches a name server.
#[derive(Debug, Default)]
pub struct LocalhostResolver(DefaultResolver);

impl Resolver for LocalhostResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        name_service::use_built_in_modules();
        let Some(host) = uri.host().filter(|host| is_localhost(host)) else {
            return self.0.resolve(uri, config, timeout);
        };
        let plain = uri.to_string().replacen(host, "localhost", 1);
        self.0.resolve(&plain.parse().map_err(|_| ureq::Error::BadUri(plain))?, config, timeout)
    }
}
