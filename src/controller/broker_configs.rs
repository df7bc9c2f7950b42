//! Changing the dynamic settings of a broker, or of them all.
//!
//! Each key is checked here by itself. Whether they fit a node's file is for that node to say, before it asks.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use super::brokers::not_registered;
use super::change::depends_on_settings;
use super::configs::{changed_overrides, check_value_size, invalid_config, not_a_list};
use super::{ConfigChange, ConfigEdit, Controller};
use crate::config::{broker_list_default, check_dynamic_key};
use crate::metadata::{Image, Overrides, Record, overrides_size_bytes};
use crate::protocol::ApiError;
use crate::types::NodeId;

/// The most dynamic settings of one broker, and of the cluster.
const KEYS_MAX: usize = 1000;
const OVERRIDES_MAX_BYTES: usize = 256 << 10;

const MIN_ISR: &str = "min.insync.replicas";

/// What to do to the dynamic settings of one broker, or with `None`, to the defaults of every broker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerEdit {
    pub broker: Option<NodeId>,
    pub edit: ConfigEdit,
}

impl BrokerEdit {
    /// The settings that this would leave the broker, or the cluster, with.
    pub fn result(&self, image: &Image) -> Result<Overrides, ApiError> {
        let current = image.broker_overrides(self.broker).cloned().unwrap_or_default();
        let default_list = |key: &str| broker_list_default(key).map(str::to_owned).ok_or_else(|| not_a_list(key));
        let overrides = match &self.edit {
            ConfigEdit::Replace(all) => all.clone(),
            ConfigEdit::Change(changes) => changed_overrides(&current, changes.clone(), default_list)?,
        };
        if overrides.len() > KEYS_MAX || overrides_size_bytes(&overrides) > OVERRIDES_MAX_BYTES {
            let message =
                format!("A broker may have {KEYS_MAX} dynamic settings, of {OVERRIDES_MAX_BYTES} bytes in all.");
            return Err(ApiError::new(ResponseError::PolicyViolation, message));
        }
        for (key, value) in &overrides {
            check_value_size(key, value)?;
            check_value_size("a key's name", key)?;
            let checked = check_dynamic_key(key, value, self.broker.is_some());
            checked.map_err(|problem| ApiError::new(ResponseError::InvalidRequest, problem))?;
        }
        self.check_min_isr(&current, &overrides).map(|()| overrides)
    }

    /// Which replicas are eligible to lead depends on it, so the controller must know it for any leader.
    fn check_min_isr(&self, current: &Overrides, overrides: &Overrides) -> Result<(), ApiError> {
        let deletion = (MIN_ISR.to_owned(), ConfigChange::Delete);
        let is_deleted = matches!(&self.edit, ConfigEdit::Change(changes) if changes.contains(&deletion));
        let is_removed = is_deleted || current.contains_key(MIN_ISR) && !overrides.contains_key(MIN_ISR);
        let problem = match self.broker {
            Some(_) if is_removed || overrides.contains_key(MIN_ISR) => {
                "Broker-level min.insync.replicas cannot be altered while ELR is enabled. Set it for the whole cluster."
            }
            None if is_removed => {
                "Cluster-level min.insync.replicas cannot be removed while ELR is enabled. Give it another value."
            }
            _ => return Ok(()),
        };
        Err(invalid_config(problem.to_owned()))
    }
}

impl Controller<'_> {
    pub(super) fn alter_broker(&mut self, edit: BrokerEdit, validate_only: bool) -> Result<(), ApiError> {
        let (broker, overrides) = (edit.broker, edit.result(&self.image)?);
        if let Some(id) = broker.filter(|id| self.image.broker(*id).is_none() && !overrides.is_empty()) {
            return Err(not_registered(id));
        }
        let is_same = self.image.broker_overrides(broker).map_or(overrides.is_empty(), |current| *current == overrides);
        if !is_same && !validate_only {
            self.emit(Record::BrokerOverrides { broker, overrides });
            self.revise(depends_on_settings, |_| ());
        }
        Ok(())
    }
}
