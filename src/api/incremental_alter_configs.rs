//! IncrementalAlterConfigs: changes only the keys of a topic or a broker that it names.

use std::ops::RangeInclusive;

use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::{Context, admin, alter};
use crate::controller::{ConfigChange, ConfigEdit};
use crate::protocol::ApiError;

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

pub async fn handle(context: &Context, request: IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse {
    let edits = request.resources.iter().map(|it| ((it.resource_type, &it.resource_name), edit(&it.configs)));
    let mut response = IncrementalAlterConfigsResponse::default();
    for ((kind, name), (error_code, error_message)) in alter::submit(context, edits, request.validate_only).await {
        let answer = AlterConfigsResourceResponse::default().with_resource_type(kind).with_resource_name(name.clone());
        response.responses.push(answer.with_error_code(error_code).with_error_message(error_message));
    }
    response
}

fn edit(configs: &[AlterableConfig]) -> Result<ConfigEdit, ApiError> {
    alter::check_distinct(configs.iter().map(|config| &config.name))?;
    configs.iter().map(change).collect::<Result<_, _>>().map(ConfigEdit::Change)
}

fn change(config: &AlterableConfig) -> Result<(String, ConfigChange), ApiError> {
    let value = || alter::required_value(&config.name, config.value.as_ref());
    let change = match config.config_operation {
        SET => ConfigChange::Set(value()?),
        DELETE => ConfigChange::Delete,
        APPEND => ConfigChange::Append(value()?),
        SUBTRACT => ConfigChange::Subtract(value()?),
        other => return Err(admin::invalid_request(format!("There is no operation {other} on a setting."))),
    };
    Ok((config.name.to_string(), change))
}
