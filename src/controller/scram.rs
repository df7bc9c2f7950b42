//! Changing the users' SCRAM credentials.

use std::sync::Arc;

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::config::ScramHash;
use crate::metadata::{Record, ScramUsers};
use crate::protocol::ApiError;
use crate::security::sasl::ScramCredential;

const USERS_MAX: usize = 50_000;
/// Of a name, and of a salt.
const PART_MAX_BYTES: usize = 1024;

/// What to do to one credential. The salted password never leaves the broker that was asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScramEdit {
    pub user: Arc<str>,
    pub hash: ScramHash,
    /// `None` deletes it.
    pub credential: Option<ScramCredential>,
}

impl ScramEdit {
    pub fn check(&self, users: &ScramUsers) -> Result<(), ApiError> {
        let Self { user, hash, credential } = self;
        let unacceptable = |message: String| Err(ApiError::new(ResponseError::UnacceptableCredential, message));
        let (least, most) = ScramHash::ITERATIONS.into_inner();
        match credential {
            None if users.get(user, *hash).is_none() => {
                let message = "Attempt to delete a user credential that does not exist";
                Err(ApiError::new(ResponseError::ResourceNotFound, message))
            }
            Some(new) if !ScramHash::ITERATIONS.contains(&new.iterations) => {
                let amount = if new.iterations < least { "few" } else { "many" };
                unacceptable(format!("Too {amount} iterations: there must be from {least} to {most}."))
            }
            Some(new) if user.len().max(new.salt.len()) > PART_MAX_BYTES => {
                unacceptable(format!("A name and a salt have at most {PART_MAX_BYTES} bytes."))
            }
            Some(_) if users.of(user).is_none() && users.names().len() >= USERS_MAX => {
                let message = format!("At most {USERS_MAX} users may have SCRAM credentials.");
                Err(ApiError::new(ResponseError::PolicyViolation, message))
            }
            _ => Ok(()),
        }
    }
}

impl Controller<'_> {
    pub(super) fn alter_scram(&mut self, edit: ScramEdit) -> Result<(), ApiError> {
        edit.check(self.image.scram())?;
        let ScramEdit { user, hash, credential } = edit;
        self.emit(Record::ScramCredential { user, hash, credential });
        Ok(())
    }
}
