//! Creating and deleting ACLs. Each ACL or filter of a command succeeds or fails by itself.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;

use super::{Controller, Outcome};
use crate::metadata::Record;
use crate::protocol::ApiError;
use crate::security::{Acl, AclFilter};

/// The most ACLs in the cluster, and the most that they may hold together.
const ACLS_MAX: usize = 100_000;
const ACLS_MAX_BYTES: usize = 32 << 20;
/// The most that one request may create or delete, as on Apache.
const REQUEST_ACLS_MAX: usize = 10_000;
/// The most ACLs that the filters of one request may look at. One without a resource's name looks at all of its kind.
const SEARCHED_MAX: usize = 20 * ACLS_MAX;
/// What a filter's own searches count as.
const SEARCH_STEPS: usize = 100;

fn too_many(message: String) -> ApiError {
    ApiError::new(ResponseError::PolicyViolation, message)
}

impl Controller<'_> {
    pub(super) fn create_acls(&mut self, acls: Vec<Acl>) -> Result<Outcome, ApiError> {
        let (mut after, mut added) = (self.image.acls().clone(), Vec::new());
        let mut results = Vec::with_capacity(acls.len());
        for acl in acls {
            results.push(match acl.check() {
                Err(problem) => Err(ApiError::new(ResponseError::InvalidRequest, problem)),
                Ok(()) if after.contains(&acl) => Ok(()),
                Ok(()) if added.len() == REQUEST_ACLS_MAX => {
                    return Err(too_many(format!("One request may create at most {REQUEST_ACLS_MAX} ACLs.")));
                }
                Ok(()) if after.len() >= ACLS_MAX || after.size_bytes() + acl.size_bytes() > ACLS_MAX_BYTES => {
                    let limits = format!("{ACLS_MAX} ACLs, of {ACLS_MAX_BYTES} bytes together");
                    Err(too_many(format!("A cluster has at most {limits}. Use prefixed ones.")))
                }
                Ok(()) => {
                    after.insert(acl.clone());
                    added.push(acl);
                    Ok(())
                }
            });
        }
        if !added.is_empty() {
            self.emit(Record::AclsAdded(added));
        }
        Ok(Outcome::Each(results))
    }

    /// As on Apache, an ACL that passes several filters is listed for each.
    pub(super) fn delete_acls(&mut self, filters: &[AclFilter]) -> Outcome {
        let (acls, mut removed) = (self.image.acls(), BTreeSet::new());
        let (mut searched, mut listed_bytes) = (0, 0);
        let delete = |filter: &AclFilter| {
            let too_wide = || too_many("The request's filters cover too much. Send fewer at a time.".into());
            let mut passed = Vec::new();
            searched += SEARCH_STEPS;
            if searched > SEARCHED_MAX {
                return Err(too_wide());
            }
            for found in filter.search(acls) {
                searched += 1;
                listed_bytes += found.map_or(0, Acl::size_bytes);
                if searched > SEARCHED_MAX || listed_bytes > ACLS_MAX_BYTES {
                    return Err(too_wide());
                }
                passed.extend(found.cloned());
            }
            if removed.len() + passed.iter().filter(|acl| !removed.contains(*acl)).count() > REQUEST_ACLS_MAX {
                let message = format!("One request may delete at most {REQUEST_ACLS_MAX} ACLs. Narrow the filter.");
                return Err(too_many(message));
            }
            removed.extend(passed.iter().cloned());
            Ok(passed)
        };
        let results = filters.iter().map(delete).collect();
        if !removed.is_empty() {
            self.emit(Record::AclsRemoved(Vec::from_iter(removed)));
        }
        Outcome::Acls(results)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::config::BrokerConfig;
    use crate::controller::Command;
    use crate::metadata::Image;
    use crate::security::{Operation, ResourceKind};

    fn creation(topics: Range<usize>) -> Command {
        let acl = |topic: usize| Acl {
            kind: ResourceKind::Topic,
            is_prefixed: false,
            name: topic.to_string().into(),
            principal: "User:alice".into(),
            host: "*".into(),
            operation: Operation::Read,
            is_allowed: true,
        };
        Command::CreateAcls(topics.map(acl).collect())
    }

    #[test]
    fn acls_keep_to_their_limits_and_survive_a_snapshot() {
        let (config, mut no_ids) = (BrokerConfig::default(), || unreachable!());
        let mut controller = Controller::new(Image::default(), &config, &mut no_ids);
        let refused = controller.decide(creation(0..REQUEST_ACLS_MAX + 1));
        assert_eq!((refused.outcome.unwrap_err().kind, refused.records.len()), (ResponseError::PolicyViolation, 0));
        for first in (0..ACLS_MAX).step_by(REQUEST_ACLS_MAX) {
            controller.decide(creation(first..first + REQUEST_ACLS_MAX));
        }
        let Ok(Outcome::Each(results)) = controller.decide(creation(ACLS_MAX - 1..ACLS_MAX + 1)).outcome else {
            panic!("a result for each")
        };
        assert_eq!((results[0].is_ok(), results[1].is_ok()), (true, false), "only a new one needs room");

        let one = AclFilter { name: Some("7".into()), ..AclFilter::default() };
        let deletion = Command::DeleteAcls(vec![AclFilter::default(), one.clone(), one]);
        let Ok(Outcome::Acls(results)) = controller.decide(deletion).outcome else { panic!("a result for each") };
        assert_eq!(Vec::from_iter(results.iter().map(|it| it.as_ref().ok().map(Vec::len))), [None, Some(1), Some(1)]);

        let image = controller.into_image();
        let (restored, _) = Image::default().apply(image.to_records(), &config).unwrap();
        assert_eq!((restored.acls().len(), restored.acls() == image.acls()), (ACLS_MAX - 1, true));
    }
}
