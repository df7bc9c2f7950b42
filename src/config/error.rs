//! What is wrong with a setting, and where it was written.
//!
//! No message holds the value of a secret, or of an unknown key, which might be one.

use std::fmt;

use super::secret::shown;
use super::settings::HIDDEN;
use super::value::shortened;

/// A topic's setting that is refused. Apache's error code for it is INVALID_CONFIG.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ConfigError {
    pub key: String,
    /// Names the key and the cause.
    pub message: String,
}

/// Where a node's setting was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    Profile(&'static str),
    /// The line is `None` for a problem with the file as a whole.
    File {
        path: String,
        line: Option<usize>,
    },
    /// The variable's name.
    Environment(String),
    CommandLine,
    /// Set while the node ran, for it or for the whole cluster.
    Dynamic,
    /// Written there with a reference to a config provider, which makes the value a secret.
    Provided(Box<Origin>),
}

impl Origin {
    pub(super) fn is_provided(&self) -> bool {
        matches!(self, Self::Provided(_))
    }

    /// How `key` is set to `value` in this place.
    fn spell(&self, key: &str, value: &str) -> String {
        match self {
            Self::File { path, .. } if super::file::is_toml(path) => {
                let is_bare = value.parse::<f64>().is_ok() || value.parse::<bool>().is_ok();
                if is_bare { format!("{key} = {value}") } else { format!("{key} = {value:?}") }
            }
            Self::Environment(_) => format!("{}={value}", super::environment::variable_name(key)),
            Self::CommandLine => format!("--set {key}={value}"),
            Self::Provided(place) => place.spell(key, value),
            _ => format!("{key}={value}"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::Profile(name) => write!(formatter, "--profile {name}"),
            Self::File { path, line: Some(line) } => write!(formatter, "{path}:{line}"),
            Self::File { path, line: None } => formatter.write_str(path),
            Self::Environment(name) => formatter.write_str(name),
            Self::CommandLine => formatter.write_str("--set"),
            Self::Dynamic => formatter.write_str("dynamic"),
            Self::Provided(place) => place.fmt(formatter),
        }
    }
}

/// An error or a warning about a node's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// Empty when the problem is not with one key.
    pub key: String,
    pub origin: Origin,
    /// Names the key and the cause.
    pub message: String,
    /// The way out.
    pub hint: Option<String>,
    /// Whether this only says that a valid setting has no effect in Ringway.
    pub is_unsupported: bool,
}

impl Problem {
    pub fn new(key: &str, origin: &Origin, message: impl Into<String>) -> Self {
        Self { key: key.to_owned(), origin: origin.clone(), message: message.into(), hint: None, is_unsupported: false }
    }

    /// A problem with a value that is not a secret. `cause` is worded to follow `key = "value"`.
    pub(super) fn with_value(key: &str, value: &str, origin: &Origin, cause: &str) -> Self {
        Self::new(key, origin, quote(key, if origin.is_provided() { HIDDEN } else { value }, cause))
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Offers a setting, in the syntax of the place that has the problem.
    pub(super) fn suggest(self, key: &str, value: &str) -> Self {
        // What is offered for a value is often made from it.
        if self.origin.is_provided() && key == self.key {
            return self;
        }
        let hint = self.origin.spell(key, value);
        self.hint(hint)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.origin != Origin::Default {
            write!(formatter, "{}: ", self.origin)?;
        }
        formatter.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(formatter, "\n  try: {hint}"))
    }
}

/// Everything that is wrong with a node's settings. It prints as `warning:` and `error:` lines.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems {
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl Problems {
    /// Notes an error, so that the checks after it still run.
    pub(super) fn keep<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }
}

impl From<Problem> for Problems {
    fn from(error: Problem) -> Self {
        Self { errors: vec![error], warnings: Vec::new() }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.warnings.iter().try_for_each(|warning| writeln!(formatter, "warning: {warning}"))?;
        self.errors.iter().try_for_each(|error| writeln!(formatter, "error: {error}"))
    }
}

impl std::error::Error for Problems {}

pub(super) fn quote(key: &str, value: &str, cause: &str) -> String {
    format!("{key} = {:?} {cause}", shortened(&shown(key, value)))
}
