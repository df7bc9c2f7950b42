//! The messages of OAUTHBEARER, of RFC 7628.

use super::scram::split_header;
use crate::config::Secret;

/// The challenge that a bad token gets. As on Apache, it does not say why.
pub const REFUSAL: &str = r#"{"status":"invalid_token"}"#;
/// Ends each pair. Alone, it acknowledges a refusal.
pub const SEPARATOR: &str = "\x01";

pub fn message(token: &Secret) -> String {
    format!("n,,{SEPARATOR}auth=Bearer {}{SEPARATOR}{SEPARATOR}", token.reveal())
}

/// Whom the client wants to act as, and its token. Extensions are ignored.
pub fn parse(message: &str) -> Option<(String, &str)> {
    let (acting_as, rest) = split_header(message)?;
    let mut pairs = rest.strip_prefix(SEPARATOR)?.strip_suffix(SEPARATOR)?.split(SEPARATOR);
    let (scheme, token) = pairs.find_map(|pair| pair.strip_prefix("auth="))?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| (acting_as, token.trim_start()))
}
