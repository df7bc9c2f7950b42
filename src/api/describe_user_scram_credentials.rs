//! DescribeUserScramCredentials: which mechanisms users have credentials for, and with how many iterations.

use std::ops::RangeInclusive;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse};
use kafka_protocol::protocol::StrBytes;

use super::alter_user_scram_credentials::HASHES;
use super::{Context, admin};
use crate::metadata::ScramUsers;
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=0;

pub async fn handle(
    context: &Context,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let (asked, response) = (request.users.unwrap_or_default(), DescribeUserScramCredentialsResponse::default());
    if let Err(error) = context.authorize(Operation::Describe, Resource::Cluster) {
        let results = asked.into_iter().map(|user| result(user.name, Err(error.into()))).collect();
        return response.with_error_code(error.code()).with_results(results);
    }
    let image = context.image();
    let mut is_repeated = IndexMap::<StrBytes, bool>::new();
    if asked.is_empty() {
        is_repeated.extend(image.scram().names().map(|name| (admin::text(name), false)));
    }
    for user in asked {
        is_repeated.entry(user.name).and_modify(|is_repeated| *is_repeated = true).or_default();
    }
    let results = is_repeated.into_iter().map(|(name, is_repeated)| {
        let described = describe(image.scram(), &name, is_repeated);
        result(name, described)
    });
    response.with_results(results.collect())
}

fn describe(users: &ScramUsers, name: &str, is_repeated: bool) -> Result<Vec<CredentialInfo>, ApiError> {
    if is_repeated {
        let message =
            format!("Cannot describe SCRAM credentials for the same user twice in a single request: {name:.100}");
        return Err(ApiError::new(ResponseError::DuplicateResource, message));
    }
    let Some(credentials) = users.of(name) else {
        let message = format!("Attempt to describe a user credential that does not exist: {name:.100}");
        return Err(ApiError::new(ResponseError::ResourceNotFound, message));
    };
    let info = |(number, hash)| {
        let iterations = credentials.get(&hash)?.iterations.cast_signed();
        Some(CredentialInfo::default().with_mechanism(number).with_iterations(iterations))
    };
    Ok(HASHES.into_iter().filter_map(info).collect())
}

fn result(user: StrBytes, described: Result<Vec<CredentialInfo>, ApiError>) -> DescribeUserScramCredentialsResult {
    let (error_code, error_message) = admin::error_fields(&described);
    let result = DescribeUserScramCredentialsResult::default().with_user(user).with_error_code(error_code);
    result.with_error_message(error_message).with_credential_infos(described.unwrap_or_default())
}
