//! The users' SCRAM credentials.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;

use super::Record;
use crate::config::ScramHash;
use crate::security::sasl::ScramCredential;

/// Never empty.
type OfUser = BTreeMap<ScramHash, ScramCredential>;

/// A clone shares everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScramUsers(OrdMap<Arc<str>, Arc<OfUser>>);

impl ScramUsers {
    pub fn get(&self, user: &str, hash: ScramHash) -> Option<&ScramCredential> {
        self.of(user)?.get(&hash)
    }

    pub fn of(&self, user: &str) -> Option<&OfUser> {
        self.0.get(user).map(Arc::as_ref)
    }

    /// In order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &Arc<str>> {
        self.0.keys()
    }

    pub(super) fn replace(&mut self, user: Arc<str>, hash: ScramHash, credential: Option<ScramCredential>) {
        let mut all = self.of(&user).cloned().unwrap_or_default();
        match credential {
            Some(credential) => all.insert(hash, credential),
            None => all.remove(&hash),
        };
        if all.is_empty() {
            self.0.remove(&user);
        } else {
            self.0.insert(user, Arc::new(all));
        }
    }

    pub(super) fn to_records(&self) -> impl Iterator<Item = Record> {
        self.0.iter().flat_map(|(user, all)| {
            all.iter().map(|(&hash, it)| Record::ScramCredential {
                user: user.clone(),
                hash,
                credential: Some(it.clone()),
            })
        })
    }
}
