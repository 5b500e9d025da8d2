//! Carries one HTTP request to a port in a sandbox, and then whatever it upgrades to.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use ramet_protocol::service::Service;

use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::listener::ConnectionPermit;

/// The caller has taken the server's credentials out of `request`.
pub async fn forward(guest: &Guest, port: u16, mut request: Request) -> Result<Response> {
    // SDKs know a closed port by these words.
    let closed =
        |why| Error::unreachable(format!("the sandbox runs, but the port is not open: {why}"));
    let stream = guest.ask(Service::Tcp { port }, closed).await?.into_stream();
    let broken = |why| Error::unreachable(format!("port {port} gave no HTTP answer: {why}"));
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());

    let record = guest.sandbox.record();
    let client = hyper::upgrade::on(&mut request);
    let permit = request.extensions_mut().remove::<ConnectionPermit>();
    let headers = request.headers_mut();
    if let Some(mask) = &record.spec.network.mask_request_host {
        let host = HeaderValue::try_from(mask.replace("${PORT}", &port.to_string()))
            .map_err(|_| Error::invalid("`maskRequestHost` is not a host name"))?;
        if let Some(real) = headers.insert(header::HOST, host) {
            headers.insert("x-forwarded-host", real);
        }
    }
    let may_upgrade = headers.contains_key(header::UPGRADE);
    let mut response = sender.send_request(request).await.map_err(broken)?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        drop_connection_headers(response.headers_mut());
    } else if may_upgrade {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(async move {
            let _permit = permit;
            if let (Ok(client), Ok(server)) = (client.await, server.await) {
                let mut client = TokioIo::new(client);
                let mut server = TokioIo::new(server);
                _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        });
    } else {
        return Err(Error::unreachable(format_args!("port {port} switched protocols unasked")));
    }
    // Each hop has its own version, and an old server in the guest need not cost the client its own.
    *response.version_mut() = Default::default();
    Ok(response.map(Body::new))
}

fn drop_connection_headers(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "transfer-encoding", "upgrade"] {
        headers.remove(name);
    }
}
