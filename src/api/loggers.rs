//! The resource BROKER_LOGGER: this node's log levels, which last until it stops.

use kafka_protocol::ResponseError;

use super::Context;
use super::admin::{check_own_id, invalid_request};
use crate::config::{ConfigEntry, ConfigSource};
use crate::controller::{ConfigChange, ConfigEdit};
use crate::logging::{self, Level};
use crate::protocol::ApiError;

pub fn describe(context: &Context, node: &str) -> Result<Vec<ConfigEntry>, ApiError> {
    check_own_id(context, node)?;
    let entry =
        |(name, level): (_, Level)| ConfigEntry::untyped(name, Some(level.0.into()), ConfigSource::DynamicLogger);
    Ok(logging::levels().into_iter().map(entry).collect())
}

/// Changes all the levels, or none.
pub fn alter(context: &Context, node: &str, edit: ConfigEdit, validate_only: bool) -> Result<(), ApiError> {
    let ConfigEdit::Change(changes) = edit else {
        return Err(invalid_request("Log levels can be changed only with IncrementalAlterConfigs."));
    };
    check_own_id(context, node)?;
    let checked: Vec<_> = changes.into_iter().map(check).collect::<Result<_, _>>()?;
    for (logger, level) in checked.into_iter().filter(|_| !validate_only) {
        tracing::warn!("the level of the logger {logger} is now {}", level.map_or("its parent's", |level| level.0));
        logging::set_level(logger, level);
    }
    Ok(())
}

fn check((name, change): (String, ConfigChange)) -> Result<(&'static str, Option<Level>), ApiError> {
    let invalid = |message: String| ApiError::new(ResponseError::InvalidConfig, message);
    let logger = || {
        let known = || logging::levels().into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
        logging::find_logger(&name)
            .ok_or_else(|| invalid(format!("Logger {name} does not exist! There are {}.", known())))
    };
    match change {
        ConfigChange::Set(level) => {
            let unknown = || invalid(format!("{level} is not TRACE, DEBUG, INFO, WARN, ERROR or FATAL."));
            Ok((logger()?, Some(Level::parse(&level).ok_or_else(unknown)?)))
        }
        ConfigChange::Delete if name == logging::ROOT => Err(invalid_request("The root logger must have a level.")),
        ConfigChange::Delete => Ok((logger()?, None)),
        _ => Err(invalid_request("A log level can only be set or deleted.")),
    }
}
