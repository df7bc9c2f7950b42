//! DescribeAcls: the ACLs that pass a filter, by resource pattern.

use std::ops::RangeInclusive;

use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{DescribeAclsRequest, DescribeAclsResponse};

use super::admin::text;
use super::{Context, acls};
use crate::runtime;
use crate::security::{Acl, Operation};

pub const VERSIONS: RangeInclusive<i16> = 1..=3;

pub async fn handle(context: &Context, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let mut response = DescribeAclsResponse::default();
    if let Err(error) = acls::admit(context, Operation::Describe) {
        return response.with_error_code(error.code()).with_error_message(error.wire_message());
    }
    let asked = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    // As on Apache, a number that means nothing here matches nothing.
    let Ok(filter) = acls::filter(&asked) else { return response };
    let image = context.image();
    for (step, found) in filter.search(image.acls()).enumerate() {
        found.into_iter().for_each(|acl| add(&mut response.resources, acl));
        runtime::yield_at_step(step).await;
    }
    response
}

/// The ACLs of one pattern come together.
fn add(resources: &mut Vec<DescribeAclsResource>, acl: &Acl) {
    let (kind, pattern_type) = (acl.kind.to_wire(), acls::pattern_type(acl));
    let described = AclDescription::default()
        .with_principal(text(&acl.principal))
        .with_host(text(&acl.host))
        .with_operation(acl.operation.to_wire())
        .with_permission_type(acls::permission_type(acl));
    match resources.last_mut() {
        Some(last)
            if (last.resource_type, last.pattern_type, &*last.resource_name) == (kind, pattern_type, &acl.name) =>
        {
            last.acls.push(described);
        }
        _ => {
            let resource = DescribeAclsResource::default().with_resource_type(kind).with_pattern_type(pattern_type);
            resources.push(resource.with_resource_name(text(&acl.name)).with_acls(vec![described]));
        }
    }
}
