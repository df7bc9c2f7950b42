//! AlterConfigs: replaces all overrides of a topic or a broker.

use std::ops::RangeInclusive;

use kafka_protocol::messages::alter_configs_request::AlterableConfig;
use kafka_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use kafka_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};

use super::{Context, alter};
use crate::controller::ConfigEdit;
use crate::protocol::ApiError;

pub const VERSIONS: RangeInclusive<i16> = 0..=2;

pub async fn handle(context: &Context, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let edits = request.resources.iter().map(|it| ((it.resource_type, &it.resource_name), edit(&it.configs)));
    let mut response = AlterConfigsResponse::default();
    for ((kind, name), (error_code, error_message)) in alter::submit(context, edits, request.validate_only).await {
        let answer = AlterConfigsResourceResponse::default().with_resource_type(kind).with_resource_name(name.clone());
        response.responses.push(answer.with_error_code(error_code).with_error_message(error_message));
    }
    response
}

fn edit(configs: &[AlterableConfig]) -> Result<ConfigEdit, ApiError> {
    alter::check_distinct(configs.iter().map(|config| &config.name))?;
    let pair = |config: &AlterableConfig| {
        Ok((config.name.to_string(), alter::required_value(&config.name, config.value.as_ref())?))
    };
    configs.iter().map(pair).collect::<Result<_, _>>().map(ConfigEdit::Replace)
}
