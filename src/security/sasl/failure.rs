//! Why a login failed: in full for the log, and as little as Apache says for the client.

use super::TokenError;
use crate::config::Mechanism;
use crate::protocol::Malformed;

/// The most characters of a client's name that are logged.
const NAME_MAX_CHARS: usize = 100;

/// A name that a client chose, quoted, shortened and escaped so that it cannot pose as a line of the log.
pub fn harmless(name: &str) -> String {
    let mut shown: String = name.chars().take(NAME_MAX_CHARS).collect();
    if shown.len() < name.len() {
        shown += "...";
    }
    format!("{shown:?}")
}

/// It prints for the log. Every name in it is [`harmless`], and none of it is a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("client without SASL on a SASL listener; set security.protocol (it sent {0})")]
    NoSasl(String),
    #[error("it sent {0} in the middle of a SASL login")]
    OutOfTurn(String),
    #[error("its request is malformed; is it speaking Kafka's protocol, with the listener's security.protocol? ({0})")]
    Malformed(#[from] Malformed),
    #[error("TLS client on a listener without TLS; set security.protocol to SASL_PLAINTEXT")]
    Tls,
    #[error("it declared {size_bytes} bytes before logging in, and sasl.server.max.receive.size is {limit_bytes}")]
    TooLarge { size_bytes: i64, limit_bytes: usize },
    #[error("mechanism {asked} is not enabled; set sasl.mechanism to one of {enabled}")]
    NotEnabled { asked: String, enabled: String },
    #[error("its {0} message is malformed")]
    BadMessage(Mechanism),
    #[error("{mechanism} login as {user} failed: unknown user")]
    UnknownUser { mechanism: Mechanism, user: String },
    #[error("{mechanism} login as {user} failed: wrong password")]
    WrongPassword { mechanism: Mechanism, user: String },
    #[error("PLAIN login failed: it gave no {0}")]
    Missing(&'static str),
    #[error("{user} asked to act as {other}")]
    Impersonation { user: String, other: String },
    #[error("it offered a delegation token, which Ringway does not have")]
    DelegationToken,
    #[error("OAUTHBEARER login failed: {0}")]
    Token(TokenError),
    #[error("it logged in as {before}, and tried to re-authenticate as {after}")]
    ChangedUser { before: String, after: String },
    #[error("it logged in with {before}, and tried to re-authenticate with {after}")]
    ChangedMechanism { before: Mechanism, after: Mechanism },
}

impl Failure {
    /// The error message of a SaslAuthenticate. It is the same for an unknown user as for a wrong password.
    pub(super) fn told(&self, mechanism: Mechanism, is_renewal: bool) -> String {
        match self {
            Self::UnknownUser { .. } | Self::WrongPassword { .. } if mechanism == Mechanism::Plain => {
                "Authentication failed: Invalid username or password".to_owned()
            }
            Self::Missing(part) => format!("Authentication failed: {part} not specified"),
            Self::Impersonation { .. } => {
                "Authentication failed: Client requested an authorization id that is different from username".to_owned()
            }
            Self::Token(_) => super::oauth::REFUSAL.to_owned(),
            Self::ChangedUser { before, after } => {
                format!("Cannot change principals during re-authentication from {before} to {after}")
            }
            _ => {
                let again = if is_renewal { "re-" } else { "" };
                format!(
                    "Authentication failed during {again}authentication due to invalid credentials with SASL mechanism {mechanism}"
                )
            }
        }
    }

    /// A client may say whom it wants to act as, but that must be itself.
    pub(super) fn check_acting_as(user: &str, other: &str) -> Result<(), Self> {
        if other.is_empty() || other == user {
            return Ok(());
        }
        Err(Self::Impersonation { user: harmless(user), other: harmless(other) })
    }
}
