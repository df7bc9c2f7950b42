//! AlterUserScramCredentials: sets and deletes SCRAM credentials, one for each user.

use std::ops::RangeInclusive;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse};
use kafka_protocol::protocol::StrBytes;

use super::commands::submit_edits;
use super::{Context, admin};
use crate::config::ScramHash;
use crate::controller::{Command, ScramEdit};
use crate::protocol::ApiError;
use crate::security::sasl::{ScramCredential, harmless};
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=0;
/// Apache's numbers for the mechanisms.
pub(super) const HASHES: [(i8, ScramHash); 2] = [(1, ScramHash::Sha256), (2, ScramHash::Sha512)];
/// It is hashed on the shard. A real one has 32 or 64.
const SALTED_MAX_BYTES: usize = 1024;

pub async fn handle(context: &Context, request: AlterUserScramCredentialsRequest) -> AlterUserScramCredentialsResponse {
    let authorized = context.authorize(Operation::Alter, Resource::Cluster);
    let deletions = request.deletions.iter().map(|it| (&it.name, it.mechanism, None));
    let upsertions = request.upsertions.iter().map(|it| (&it.name, it.mechanism, Some(it)));
    let image = context.image();

    let mut edits = IndexMap::<&StrBytes, Result<ScramEdit, ApiError>>::new();
    for (name, mechanism, upsertion) in deletions.chain(upsertions) {
        let unacceptable = |message| ApiError::new(ResponseError::UnacceptableCredential, message);
        let edit = || {
            authorized?;
            if name.is_empty() {
                return Err(unacceptable("Username must not be empty"));
            }
            let unknown = || ApiError::new(ResponseError::UnsupportedSaslMechanism, "Unknown SCRAM mechanism");
            let &(_, hash) = HASHES.iter().find(|(number, _)| *number == mechanism).ok_or_else(unknown)?;
            let credential = match upsertion {
                // Anyone could log in with an empty one.
                Some(new) if !(1..=SALTED_MAX_BYTES).contains(&new.salted_password.len()) => {
                    return Err(unacceptable("A salted password is as long as the mechanism's hash."));
                }
                Some(new) => {
                    let iterations = new.iterations.max(0).unsigned_abs();
                    Some(ScramCredential::from_salted(hash, &new.salted_password, new.salt.to_vec(), iterations))
                }
                None => None,
            };
            Ok(ScramEdit { user: name.as_str().into(), hash, credential })
        };
        // As on Apache, a user's first fault stands, and none of its edits is carried out.
        match edits.get_mut(name) {
            None => drop(edits.insert(name, edit())),
            Some(earlier) => {
                let checked = earlier.clone().and_then(|edit| edit.check(image.scram()));
                *earlier = Err(checked.err().unwrap_or_else(twice));
            }
        }
        crate::runtime::yield_if_needed().await;
    }

    let mut response = AlterUserScramCredentialsResponse::default();
    for (name, result) in submit_edits(context, edits, Command::AlterScram).await {
        if result.is_ok() {
            tracing::info!(
                "{} changed the SCRAM credentials of {}",
                harmless(context.principal.name()),
                harmless(name)
            );
        }
        let (error_code, error_message) = admin::error_fields(&result);
        let answer = AlterUserScramCredentialsResult::default().with_user(name.clone());
        response.results.push(answer.with_error_code(error_code).with_error_message(error_message));
    }
    response
}

fn twice() -> ApiError {
    ApiError::new(ResponseError::DuplicateResource, "A user credential cannot be altered twice in the same request")
}
