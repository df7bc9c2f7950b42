//! How a node or a command logs in to a listener.

use super::scope::{JAAS_LINE, PACKAGE, Scope};
use super::{Mechanism, TokenSource};
use crate::config::{Origin, Problem, Secret};

#[derive(Clone, Debug, PartialEq)]
pub enum Credentials {
    /// For PLAIN and SCRAM.
    Password {
        user: String,
        password: Secret,
    },
    Token(TokenSource),
}

#[derive(Clone, Debug, PartialEq)]
pub struct SaslLogin {
    pub mechanism: Mechanism,
    pub credentials: Credentials,
}

impl SaslLogin {
    /// From a Java client's properties. `java_options` is `KAFKA_OPTS`, which may name a JAAS file.
    pub fn for_client(lookup: &dyn Fn(&str) -> Option<String>, java_options: &str) -> Result<Self, Problem> {
        let key = "sasl.mechanism";
        let mechanism = Mechanism::from_setting(lookup(key).as_deref().unwrap_or("GSSAPI")).map_err(|cause| {
            Problem::new(key, &Origin::Default, format!("{key} {cause}")).suggest(key, "SCRAM-SHA-512")
        })?;
        Self::build(&Scope::of_client(lookup, java_options, mechanism))
    }

    pub(super) fn build(scope: &Scope<'_>) -> Result<Self, Problem> {
        scope.check_classes()?;
        let mechanism = scope.mechanism;
        if mechanism == Mechanism::OAuthBearer {
            return Ok(Self { mechanism, credentials: Credentials::Token(TokenSource::build(scope)?) });
        }
        let credentials = scope.modules()?.into_iter().find_map(|mut module| {
            let (user, password) = (module.options.remove("username")?, module.options.remove("password")?);
            Some(Credentials::Password { user: user.reveal().to_owned(), password })
        });
        let missing = || {
            let example = format!("{PACKAGE}{} required username=\"...\" password=\"...\";", scope.module_class());
            let problem = scope.problem(JAAS_LINE, "has no username and password to log in with, nor has a JAAS file");
            problem.suggest(&scope.own_name(JAAS_LINE), &example)
        };
        Ok(Self { mechanism, credentials: credentials.ok_or_else(missing)? })
    }
}
