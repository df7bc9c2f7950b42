//! DeleteAcls: deletes the ACLs that pass each filter, and lists them.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::{DeleteAclsRequest, DeleteAclsResponse};

use super::admin::{self, text};
use super::commands::{self, NO_TIMEOUT};
use super::{Context, acls};
use crate::controller::{Command, Outcome};
use crate::runtime;
use crate::security::{Acl, Operation};

pub const VERSIONS: RangeInclusive<i16> = 1..=3;

pub async fn handle(context: &Context, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let admitted = acls::admit(context, Operation::Alter);
    let filters = request.filters.iter().map(|asked| admitted.clone().and_then(|()| acls::filter(asked))).enumerate();
    let unpack = |outcome| if let Outcome::Acls(results) = outcome { Some(results) } else { None };
    let mut response = DeleteAclsResponse::default();
    for (_, result) in commands::submit_each(context, NO_TIMEOUT, filters, Command::DeleteAcls, unpack).await {
        let (error_code, error_message) = admin::error_fields(&result);
        let answer = DeleteAclsFilterResult::default().with_error_code(error_code).with_error_message(error_message);
        response.filter_results.push(answer.with_matching_acls(result.iter().flatten().map(describe).collect()));
        runtime::yield_if_needed().await;
    }
    acls::log_change(context, "deleted", response.filter_results.iter().map(|it| it.matching_acls.len()).sum());
    response
}

fn describe(acl: &Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.kind.to_wire())
        .with_resource_name(text(&acl.name))
        .with_pattern_type(acls::pattern_type(acl))
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.host))
        .with_operation(acl.operation.to_wire())
        .with_permission_type(acls::permission_type(acl))
}
