//! CreateAcls. One that exists already counts as created.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::{CreateAclsRequest, CreateAclsResponse};

use super::acls::{self, ANY, LITERAL, MATCH, PREFIXED};
use super::commands::submit_edits;
use super::{Context, admin};
use crate::controller::Command;
use crate::protocol::ApiError;
use crate::security::{Acl, Operation};

pub const VERSIONS: RangeInclusive<i16> = 1..=3;

pub async fn handle(context: &Context, request: CreateAclsRequest) -> CreateAclsResponse {
    let admitted =
        acls::admit(context, Operation::Alter).and_then(|()| request.creations.iter().try_for_each(check_definite));
    let wanted = request.creations.iter().map(|creation| admitted.clone().and_then(|()| acl(creation))).enumerate();
    let results = submit_edits(context, wanted, Command::CreateAcls).await;
    acls::log_change(context, "created", results.iter().filter(|(_, result)| result.is_ok()).count());
    let describe = |(_, result): (usize, Result<(), ApiError>)| {
        let (error_code, error_message) = admin::error_fields(&result);
        AclCreationResult::default().with_error_code(error_code).with_error_message(error_message)
    };
    CreateAclsResponse::default().with_results(results.into_iter().map(describe).collect())
}

/// As on Apache, a value that only a filter may have fails the whole request, and with this code.
fn check_definite(creation: &AclCreation) -> Result<(), ApiError> {
    let codes = [creation.resource_type, creation.resource_pattern_type, creation.operation, creation.permission_type];
    if codes.contains(&ANY) || creation.resource_pattern_type == MATCH {
        return Err(ApiError::new(
            ResponseError::UnknownServerError,
            "Only a filter may say ANY or MATCH, not an ACL.",
        ));
    }
    Ok(())
}

fn acl(creation: &AclCreation) -> Result<Acl, ApiError> {
    Ok(Acl {
        kind: acls::kind(creation.resource_type)?,
        is_prefixed: match creation.resource_pattern_type {
            LITERAL => false,
            PREFIXED => true,
            other => return Err(acls::unknown("pattern type", other)),
        },
        name: creation.resource_name.as_str().into(),
        principal: creation.principal.as_str().into(),
        host: creation.host.as_str().into(),
        operation: acls::operation(creation.operation)?,
        is_allowed: acls::is_allowed(creation.permission_type)?,
    })
}
