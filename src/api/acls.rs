//! What the three ACL requests share: their rights, and the wire's numbers.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;

use super::Context;
use super::admin::invalid_request;
use crate::protocol::ApiError;
use crate::security::sasl::harmless;
use crate::security::{Acl, AclFilter, Operation, PatternFilter, Resource, ResourceKind};

/// In every field of a filter.
pub const ANY: i8 = 1;
pub const MATCH: i8 = 2;
pub const LITERAL: i8 = 3;
pub const PREFIXED: i8 = 4;
pub const DENY: i8 = 2;
pub const ALLOW: i8 = 3;

pub fn admit(context: &Context, operation: Operation) -> Result<(), ApiError> {
    context.authorize(operation, Resource::Cluster)?;
    let message = "This broker has no authorizer. Set authorizer.class.name on every node.";
    context.config().authorizer.as_ref().map(drop).ok_or(ApiError::new(ResponseError::SecurityDisabled, message))
}

pub fn unknown(field: &str, code: i8) -> ApiError {
    invalid_request(format!("No {field} has the number {code}."))
}

pub fn kind(code: i8) -> Result<ResourceKind, ApiError> {
    ResourceKind::from_wire(code).ok_or_else(|| unknown("resource type", code))
}

pub fn operation(code: i8) -> Result<Operation, ApiError> {
    Operation::from_wire(code).ok_or_else(|| unknown("operation", code))
}

pub fn is_allowed(code: i8) -> Result<bool, ApiError> {
    matches!(code, DENY | ALLOW).then_some(code == ALLOW).ok_or_else(|| unknown("permission type", code))
}

pub fn pattern_type(acl: &Acl) -> i8 {
    if acl.is_prefixed { PREFIXED } else { LITERAL }
}

pub fn permission_type(acl: &Acl) -> i8 {
    if acl.is_allowed { ALLOW } else { DENY }
}

pub fn filter(asked: &DeleteAclsFilter) -> Result<AclFilter, ApiError> {
    let unless_any = |code| (code != ANY).then_some(code);
    Ok(AclFilter {
        kind: unless_any(asked.resource_type_filter).map(kind).transpose()?,
        pattern: match asked.pattern_type_filter {
            ANY => PatternFilter::Any,
            MATCH => PatternFilter::Match,
            LITERAL => PatternFilter::Literal,
            PREFIXED => PatternFilter::Prefixed,
            other => return Err(unknown("pattern type", other)),
        },
        name: asked.resource_name_filter.as_deref().map(str::to_owned),
        principal: asked.principal_filter.as_deref().map(str::to_owned),
        host: asked.host_filter.as_deref().map(str::to_owned),
        operation: unless_any(asked.operation).map(operation).transpose()?,
        is_allowed: unless_any(asked.permission_type).map(is_allowed).transpose()?,
    })
}

/// Tells the operator who changed the ACLs.
pub fn log_change(context: &Context, verb: &str, count: usize) {
    if count > 0 {
        tracing::info!("{} {verb} {count} ACL(s)", harmless(context.principal.name()));
    }
}
