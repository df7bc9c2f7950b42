//! One request to an identity provider. It follows no redirect and uses no proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{Certificate, RootCerts};

use super::DOCUMENT_MAX_BYTES;
use crate::config::{Location, Secret, TlsConfig, read_at_most};
use crate::transport::stores;
use crate::transport::tls::provider;

/// A POST's `Authorization`, and its form.
pub type Post<'a> = (Secret, Vec<(&'a str, &'a str)>);

/// A file's content, or the body of a reply. The error follows the location in a sentence, and quotes no body.
pub fn fetch(location: &Location, post: Option<Post<'_>>) -> Result<Vec<u8>, String> {
    let (url, tls_options, connect_ms, read_ms) = match location {
        Location::File(path) => {
            return read_at_most(path.as_ref(), DOCUMENT_MAX_BYTES).map_err(|error| format!("cannot be read: {error}"));
        }
        Location::Http { url, tls_options, connect_timeout_ms, read_timeout_ms } => {
            (url, tls_options, *connect_timeout_ms, *read_timeout_ms)
        }
    };
    let mut config = Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_connect(Some(Duration::from_millis(connect_ms)))
        .timeout_global(Some(Duration::from_millis(connect_ms + read_ms)));
    if !url.starts_with("http:") {
        config = config.tls_config(tls(tls_options)?);
    }
    let agent = config.build().new_agent();
    let reply = match post {
        Some((authorization, form)) => agent.post(url).header("Authorization", authorization.reveal()).send_form(form),
        None => agent.get(url).call(),
    };
    let mut reply = reply.map_err(|error| format!("cannot be reached: {error}"))?;
    if !reply.status().is_success() {
        return Err(format!("answered with HTTP {}", reply.status()));
    }
    let body = reply.body_mut().with_config().limit(DOCUMENT_MAX_BYTES).read_to_vec();
    body.map_err(|error| format!("sent an answer that cannot be read: {error}"))
}

fn tls(options: &BTreeMap<String, Secret>) -> Result<ureq::tls::TlsConfig, String> {
    let unusable =
        |problem: crate::config::Problem| format!("cannot be asked: in its JAAS module, {}", problem.message);
    let config = TlsConfig::for_client(|key| options.get(key).map(Secret::reveal)).map_err(unusable)?;
    if config.keystore.is_some() {
        return Err(
            "cannot be asked: its JAAS module has a key store, and Ringway shows a provider no certificate".into()
        );
    }
    let roots = match &config.truststore {
        Some(store) => stores::trusted(&config, store).map_err(unusable)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    Ok(ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider()))
        .root_certs(RootCerts::new_with_certs(&roots))
        .build())
}
