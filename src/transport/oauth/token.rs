//! Gets a client's token: from a file each time, or from an endpoint when the last one has aged.

use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::http;
use crate::config::{Location, Secret, TokenSource};
use crate::runtime;
use crate::security::sasl::expiry_ms;

/// Each source's last token, and until when it is used. It is locked during a request, which all links then share.
static GRANTED: Mutex<Vec<(TokenSource, Secret, i64)>> = Mutex::new(Vec::new());

#[derive(Deserialize)]
struct Grant {
    access_token: Option<String>,
    /// Apache takes this if there is no other.
    id_token: Option<String>,
}

pub fn token(source: &TokenSource) -> Result<Secret, String> {
    let token = match source.location {
        Location::File(_) => http::fetch(&source.location, None).and_then(|it| checked(&String::from_utf8_lossy(&it))),
        Location::Http { .. } => granted(source),
    };
    token.map_err(|cause| format!("sasl.oauthbearer.token.endpoint.url names {}, which {cause}", source.location))
}

fn granted(source: &TokenSource) -> Result<Secret, String> {
    let mut granted = GRANTED.lock().expect("a panic aborts");
    let now_ms = runtime::now().wall_ms;
    granted.retain(|(_, _, until_ms)| now_ms < *until_ms);
    if let Some((_, token, _)) = granted.iter().find(|(known, ..)| known == source) {
        return Ok(token.clone());
    }
    let basic = STANDARD.encode(format!("{}:{}", source.client_id, source.client_secret.reveal()));
    let mut form = vec![("grant_type", "client_credentials")];
    form.extend(source.scope.as_deref().map(|scope| ("scope", scope)));
    let body = http::fetch(&source.location, Some((Secret::new(format!("Basic {basic}")), form)))?;
    let grant = serde_json::from_slice::<Grant>(&body).ok().and_then(|grant| grant.access_token.or(grant.id_token));
    let token = checked(&grant.ok_or("answered without an access_token")?)?;
    let life_ms = expiry_ms(token.reveal()).map_or(0, |expires_ms| expires_ms - now_ms);
    granted.push((source.clone(), token.clone(), now_ms.saturating_add((life_ms as f64 * source.reuse_factor) as i64)));
    Ok(token)
}

/// What does not look like a JWT is not sent, in case the setting names some other secret.
fn checked(text: &str) -> Result<Secret, String> {
    let token = text.trim();
    let is_jwt = token.bytes().all(|byte| byte.is_ascii_graphic()) && expiry_ms(token).is_some();
    is_jwt.then(|| Secret::new(token)).ok_or_else(|| "gave no JWT with an exp claim".to_owned())
}
