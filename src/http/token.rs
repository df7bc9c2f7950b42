//! Checks the token of `ringway.http.token`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::message::{Request, Response, Status};
use crate::config::Secret;

/// An orchestrator's probes carry no secret, and learn only whether the node serves.
const OPEN_PATHS: [&str; 2] = ["/health", "/ready"];

/// An error is what to answer instead. A browser asks its user when it gets that.
pub fn check(token: Option<&Secret>, request: &Request) -> Result<(), Response> {
    let Some(token) = token.filter(|_| !OPEN_PATHS.contains(&request.path.as_str())) else { return Ok(()) };
    let offered = request.authorization.as_ref().and_then(|header| offered_in(header.reveal()));
    if offered.is_some_and(|offered| token.matches(&offered)) {
        return Ok(());
    }
    Err(Response {
        headers: &[("WWW-Authenticate", "Basic realm=\"Ringway\""), ("WWW-Authenticate", "Bearer realm=\"Ringway\"")],
        ..Response::line(Status::Unauthorized, "give ringway.http.token as a bearer token, or as any user's password")
    })
}

fn offered_in(header: &str) -> Option<Vec<u8>> {
    let (scheme, credentials) = header.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(credentials.trim().into()),
        "basic" => {
            let pair = STANDARD.decode(credentials.trim()).ok()?;
            pair.splitn(2, |byte| *byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(path: &str, header: Option<&str>) -> bool {
        let request = Request { path: path.into(), wants_body: true, authorization: header.map(Secret::new) };
        check(Some(&Secret::new("to:ken")), &request).is_ok()
    }

    #[test]
    fn the_token_is_a_bearer_token_or_any_users_password() {
        let basic = |pair: &str| format!("Basic {}", STANDARD.encode(pair));
        for header in ["Bearer to:ken", "bearer  to:ken", &basic("me:to:ken"), &basic(":to:ken")] {
            assert!(passes("/metrics", Some(header)), "{header}");
        }
        for header in ["", "to:ken", "Bearer ", "Bearer to:ke", "Basic to:ken", "Digest to:ken", &basic("to:ken")] {
            assert!(!passes("/metrics", Some(header)), "{header}");
        }
    }

    #[test]
    fn only_the_probes_need_none() {
        assert!(passes("/health", None) && passes("/ready", None));
        for path in ["/", "/metrics", "/status.json", "/status.js", "/health/../metrics", "/unknown"] {
            assert!(!passes(path, None), "{path}");
        }
    }
}
