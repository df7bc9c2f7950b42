//! A password, key or token, which cannot be printed by accident.

use std::borrow::Cow;
use std::fmt;

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::settings::HIDDEN;

/// It has no `Display`, its `Debug` hides it, and `==` takes the same time wherever two differ.
#[derive(Clone, Default)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Digests are compared, so that the time does not tell whether the lengths agree either.
    pub fn matches(&self, offered: &[u8]) -> bool {
        digest(&SHA256, self.0.as_bytes()).as_ref().ct_eq(digest(&SHA256, offered).as_ref()).into()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.0.as_bytes())
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(HIDDEN)
    }
}

/// What may be shown of the value of a key that is no secret as a whole.
pub(super) fn shown<'a>(name: &str, value: &'a str) -> Cow<'a, str> {
    if name.ends_with(".url") && !value.starts_with("file:") { shown_url(value).into() } else { value.into() }
}

/// Hides the user and the query. The URL is not parsed, because one that is malformed holds its password all the same.
pub(super) fn shown_url(url: &str) -> String {
    let is_scheme = |text: &str| !text.contains([':', '@', '?']);
    let (scheme, rest) = url.split_at(url.find("://").filter(|at| is_scheme(&url[..*at])).map_or(0, |at| at + 3));
    let (place, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    if query.contains('@') {
        // A password with a `?` cannot be told from a query with an `@`.
        return format!("{scheme}{HIDDEN}");
    }
    let place = place.rsplit_once('@').map_or(place.to_owned(), |(_, host)| format!("{HIDDEN}@{host}"));
    if query.is_empty() { format!("{scheme}{place}") } else { format!("{scheme}{place}?{HIDDEN}") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;

    #[test]
    fn a_url_is_shown_without_its_user_and_its_query() {
        for (url, expected) in [
            ("https://provider.test:8443/keys", "https://provider.test:8443/keys"),
            ("https://me:pa/s@s@provider.test/keys?key=1", "https://[hidden]@provider.test/keys?[hidden]"),
            ("https://me:pa?ss@provider.test/keys", "https://[hidden]"),
            ("me:pa://ss@provider.test", "[hidden]@provider.test"),
            ("file:///home/me@work/keys", "file:///home/me@work/keys"),
        ] {
            assert_eq!(shown("sasl.oauthbearer.jwks.endpoint.url", url), expected);
        }
    }

    #[test]
    fn no_report_of_the_settings_has_the_credentials_in_a_url() {
        let url = "https://me:hunter2#1@provider.test/token?key=hunter2";
        for name in ["sasl.oauthbearer.token.endpoint.url", "listener.name.a.sasl.oauthbearer.jwks.endpoint.url"] {
            let broker = BrokerConfig::from_pairs(&[(name, url)]).unwrap();
            let refusal = BrokerConfig::from_pairs(&[(name, &format!("'{url}'"))]).unwrap_err();
            for report in [
                format!("{:?}", broker.settings.effective()),
                format!("{:?}", broker.describe_broker()),
                refusal.to_string(),
            ] {
                assert!(report.contains("provider.test/token") && !report.contains("hunter2"), "{report}");
            }
        }
    }

    #[test]
    fn a_secret_matches_only_itself_and_is_never_printed() {
        let secret = Secret::new("hunter2");
        assert!(secret.matches(b"hunter2"));
        assert!(!secret.matches(b"hunter") && !secret.matches(b"hunter22") && !secret.matches(b""));
        assert_eq!(format!("{secret:?}"), "[hidden]");
    }
}
