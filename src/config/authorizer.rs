//! `authorizer.class.name`, and the two settings of Apache's standard authorizer.

use std::collections::BTreeSet;

use super::{Problem, Settings};

const CLASS: &str = "authorizer.class.name";
const SUPER_USERS: &str = "super.users";
const STANDARD: &str = "org.apache.kafka.metadata.authorizer.StandardAuthorizer";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuthorizerConfig {
    /// Each with its type, as in `User:alice`.
    pub super_users: BTreeSet<String>,
    /// `allow.everyone.if.no.acl.found`.
    pub is_open_without_acls: bool,
}

impl AuthorizerConfig {
    /// `None` if anyone may do anything.
    pub(super) fn build(settings: &Settings) -> Result<Option<Self>, Problem> {
        let Some(class) = settings.non_empty(CLASS) else { return Ok(None) };
        if class != STANDARD {
            let cause = "is a class that Ringway cannot load: it has only Apache's standard authorizer";
            return Err(settings.problem(CLASS, cause).suggest(CLASS, STANDARD));
        }
        let listed = settings.text(SUPER_USERS).unwrap_or_default().split(';').map(str::trim);
        let super_users: BTreeSet<String> = listed.filter(|user| !user.is_empty()).map(str::to_owned).collect();
        if super_users.iter().any(|user| !user.contains(':')) {
            let problem = settings.problem(SUPER_USERS, "is not a list of type:name, with semicolons between");
            return Err(problem.suggest(SUPER_USERS, "User:admin;User:broker"));
        }
        Ok(Some(Self { super_users, is_open_without_acls: settings.get("allow.everyone.if.no.acl.found") }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::BrokerConfig;

    #[test]
    fn only_semicolons_part_super_users() {
        let config = BrokerConfig::from_pairs(&[(CLASS, STANDARD), (SUPER_USERS, "User:CN=a,O=b; User:c;")]).unwrap();
        assert_eq!(Vec::from_iter(config.authorizer.unwrap().super_users), ["User:CN=a,O=b", "User:c"]);
        let problems = BrokerConfig::from_pairs(&[(CLASS, STANDARD), (SUPER_USERS, "admin")]).unwrap_err();
        assert_eq!(problems.errors[0].key, SUPER_USERS);
    }

    #[test]
    fn another_authorizer_stops_the_start_by_name() {
        let class = "kafka.security.authorizer.AclAuthorizer";
        assert!(BrokerConfig::from_pairs(&[(CLASS, class)]).unwrap_err().to_string().contains(class));
    }
}
