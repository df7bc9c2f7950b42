//! DescribeClientQuotas: the entities that match a filter, with their quotas.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{DescribeClientQuotasRequest, DescribeClientQuotasResponse};

use super::Context;
use super::admin::{invalid_request, text};
use crate::metadata::{Entity, QuotaKey, QuotaValues, Who};
use crate::protocol::ApiError;
use crate::runtime;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

pub async fn handle(context: &Context, request: DescribeClientQuotasRequest) -> DescribeClientQuotasResponse {
    let response = DescribeClientQuotasResponse::default().with_error_message(None);
    let authorized = context.authorize(Operation::DescribeConfigs, Resource::Cluster).map_err(ApiError::from);
    if let Err(error) = authorized.and_then(|()| check(&request.components)) {
        return response.with_error_code(error.code()).with_error_message(error.wire_message()).with_entries(None);
    }
    let (image, mut entries) = (context.image(), Vec::new());
    for (step, (entity, values)) in image.quotas().entries().enumerate() {
        let has_others = request.strict && entity.parts().count() != request.components.len();
        if !has_others && request.components.iter().all(|component| matches(entity, component)) {
            entries.push(describe(entity, values));
        }
        runtime::yield_at_step(step).await;
    }
    response.with_entries(Some(entries))
}

fn check(components: &[ComponentData]) -> Result<(), ApiError> {
    let mut seen = Entity::default();
    for component in components {
        let kind = component.entity_type.as_str();
        let Some(part) = seen.part_mut(kind) else {
            let error = if kind.is_empty() { ResponseError::InvalidRequest } else { ResponseError::UnsupportedVersion };
            return Err(ApiError::new(error, format!("Quotas are for a user, a client-id or an ip, not {kind:.100}.")));
        };
        if part.replace(Who::Default).is_some() {
            return Err(invalid_request(format!("The filter names {kind} more than once.")));
        }
        if !matches!(
            (component.match_type, &component._match),
            (MATCH_EXACT, Some(_)) | (MATCH_DEFAULT | MATCH_ANY, None)
        ) {
            return Err(invalid_request("Give a name with match type 0, and none with match type 1 or 2."));
        }
    }
    if seen.ip.is_some() && components.len() > 1 {
        return Err(invalid_request("An ip cannot be combined with a user or a client-id."));
    }
    Ok(())
}

fn matches(entity: &Entity, component: &ComponentData) -> bool {
    let part = entity.parts().find(|(kind, _)| *kind == component.entity_type.as_str());
    part.is_some_and(|(_, who)| component.match_type == MATCH_ANY || who.name() == component._match.as_deref())
}

fn describe(entity: &Entity, values: &QuotaValues) -> EntryData {
    let part = |(kind, who): (&'static str, &Who)| {
        EntityData::default().with_entity_type(kind.into()).with_entity_name(who.name().map(text))
    };
    let value = |(key, value): (&QuotaKey, &f64)| ValueData::default().with_key(key.name().into()).with_value(*value);
    EntryData::default().with_entity(entity.parts().map(part).collect()).with_values(values.iter().map(value).collect())
}
