//! AlterClientQuotas: sets and removes the quotas of users, client ids and addresses.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_client_quotas_request::{EntryData, OpData};
use kafka_protocol::messages::alter_client_quotas_response as answer;
use kafka_protocol::messages::{AlterClientQuotasRequest, AlterClientQuotasResponse};
use kafka_protocol::protocol::StrBytes;

use super::admin::{self, invalid_request};
use super::commands::submit_edits;
use super::{Context, alter};
use crate::controller::{Command, QuotaEdit};
use crate::metadata::{Entity, QuotaKey, Who};
use crate::protocol::ApiError;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

/// An entity as it was asked for: the name of each type. Of a type that comes twice, the last counts.
type Asked<'a> = BTreeMap<&'a StrBytes, Option<&'a StrBytes>>;

pub async fn handle(context: &Context, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let authorized = context.authorize(Operation::AlterConfigs, Resource::Cluster);
    let edits = request.entries.iter().map(|entry| {
        let asked: Asked<'_> = entry.entity.iter().map(|part| (&part.entity_type, part.entity_name.as_ref())).collect();
        let edit = authorized.map_err(ApiError::from).and_then(|()| edit(&asked, entry));
        (asked, edit)
    });
    let validate_only = request.validate_only;
    let command = |edits| Command::AlterQuotas { edits, validate_only };

    let mut response = AlterClientQuotasResponse::default();
    for (asked, result) in submit_edits(context, edits, command).await {
        if result.is_ok() && !validate_only {
            let parts = asked.iter().map(|(kind, name)| format!("{kind} {}", name.map_or("<default>", |name| name)));
            tracing::info!("changed the quotas of {}", parts.collect::<Vec<_>>().join(" with ").escape_debug());
        }
        let part = |(kind, name): (&StrBytes, Option<&StrBytes>)| {
            answer::EntityData::default().with_entity_type(kind.clone()).with_entity_name(name.cloned())
        };
        let (error_code, error_message) = admin::error_fields(&result);
        let entry = answer::EntryData::default().with_entity(asked.into_iter().map(part).collect());
        response.entries.push(entry.with_error_code(error_code).with_error_message(error_message));
    }
    response
}

fn edit(asked: &Asked<'_>, entry: &EntryData) -> Result<QuotaEdit, ApiError> {
    let mut entity = Entity::default();
    for (kind, name) in asked {
        let unknown =
            || invalid_request(format!("Quotas are for a user, a client-id or an ip, not a {:.100}.", kind.as_str()));
        *entity.part_mut(kind).ok_or_else(unknown)? =
            Some(name.map_or(Who::Default, |name| Who::Named(name.as_str().into())));
    }
    alter::check_distinct(entry.ops.iter().map(|op| &op.key))?;
    let change = |op: &OpData| match QuotaKey::parse(&op.key) {
        Some(key) => Some(Ok((key, (!op.remove).then_some(op.value)))),
        None if op.remove => None,
        None => Some(Err(invalid_request(format!("There is no quota named {:.100}.", op.key.as_str())))),
    };
    Ok(QuotaEdit { entity, changes: entry.ops.iter().filter_map(change).collect::<Result<_, _>>()? })
}
