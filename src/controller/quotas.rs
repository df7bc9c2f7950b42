//! Changing the quotas of clients and of addresses. One fault refuses all changes to its entity.

use std::net::IpAddr;

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::Controller;
use crate::metadata::{Entity, QuotaKey, Record, Who};
use crate::protocol::ApiError;

/// The most entities that have quotas.
const ENTITIES_MAX: usize = 50_000;
const NAME_MAX_BYTES: usize = 1024;
/// How far from a whole number one may be, as on Apache.
const FRACTION_MAX: f64 = 1e-6;

/// What to do to one entity's quotas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuotaEdit {
    pub entity: Entity,
    /// `None` removes the quota.
    pub changes: Vec<(QuotaKey, Option<f64>)>,
}

impl Controller<'_> {
    pub(super) fn alter_quotas(&mut self, edit: QuotaEdit, validate_only: bool) -> Result<(), ApiError> {
        let QuotaEdit { entity, changes } = edit;
        let invalid = |problem| ApiError::new(ResponseError::InvalidRequest, problem);
        check_entity(&entity).map_err(invalid)?;
        let current = self.image.quotas().get(&entity).cloned().unwrap_or_default();
        let mut values = current.clone();
        for (key, value) in changes {
            match value {
                Some(value) => values.insert(key, check_value(&entity, key, value).map_err(invalid)?),
                None => values.remove(&key),
            };
        }
        if current.is_empty() && !values.is_empty() && self.image.quotas().len() >= ENTITIES_MAX {
            let message = format!("At most {ENTITIES_MAX} entities may have quotas. Use a default for most clients.");
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        if values != current && !validate_only {
            self.emit(Record::Quotas { entity, values });
        }
        Ok(())
    }
}

fn check_entity(entity: &Entity) -> Result<(), String> {
    for (kind, name) in entity.parts().filter_map(|(kind, who)| Some((kind, who.name()?))) {
        if !(1..=NAME_MAX_BYTES).contains(&name.len()) {
            return Err(format!(
                "The name of a {kind} has from 1 to {NAME_MAX_BYTES} bytes. Give null for the default."
            ));
        }
    }
    match (&entity.ip, entity.parts().count()) {
        (_, 0) => Err("Name a user, a client-id or an ip.".to_owned()),
        (Some(_), 2..) => Err("An ip cannot be combined with a user or a client-id.".to_owned()),
        (Some(Who::Named(name)), _) if name.parse::<IpAddr>().is_err() => Err(format!("{name} is not an IP address.")),
        _ => Ok(()),
    }
}

fn check_value(entity: &Entity, key: QuotaKey, value: f64) -> Result<f64, String> {
    let whole_max = match key {
        QuotaKey::ProducerByteRate | QuotaKey::ConsumerByteRate => Some(i64::MAX as f64),
        QuotaKey::ConnectionCreationRate => Some(i32::MAX.into()),
        QuotaKey::RequestPercentage | QuotaKey::ControllerMutationRate => None,
    };
    let problem = match whole_max {
        _ if entity.ip.is_some() != (key == QuotaKey::ConnectionCreationRate) => {
            "is not a quota of this kind of entity"
        }
        _ if value.is_nan() || value <= 0.0 => "must be greater than 0",
        Some(most) if value > most => "is too large",
        Some(_) if value.fract() > FRACTION_MAX => "must be a whole number",
        _ => return Ok(value),
    };
    Err(format!("{} {problem}.", key.name()))
}
