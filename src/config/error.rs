//! What is wrong with a setting.

/// A setting that is refused. For a topic's setting, Apache's error code is INVALID_CONFIG.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ConfigError {
    pub key: String,
    /// Names the key and the cause.
    pub message: String,
}
