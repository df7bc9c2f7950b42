//! DescribeConfigs, for topics, this broker, its loggers and the defaults of every broker.
//!
//! A few bytes ask for kilobytes here. So a repeated question is answered once, and the work has a limit.

use std::ops::RangeInclusive;

use indexmap::IndexSet;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::admin::{self, RESOURCE_BROKER, RESOURCE_LOGGER, RESOURCE_TOPIC};
use super::{Context, loggers};
use crate::config::{BrokerConfig, ConfigEntry, Synonym};
use crate::protocol::ApiError;
use crate::security::Operation;

pub const VERSIONS: RangeInclusive<i16> = 1..=4;

pub async fn handle(context: &Context, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let resources = request.resources.iter();
    let questions: IndexSet<(i8, &StrBytes, &[StrBytes])> = resources
        .map(|it| (it.resource_type, &it.resource_name, it.configuration_keys.as_deref().unwrap_or_default()))
        .collect();

    let mut response = DescribeConfigsResponse::default();
    let mut room_bytes = admin::settings_room_bytes(context);
    for (kind, name, keys) in questions {
        let result = if room_bytes > 0 {
            entries(context, kind, name)
        } else {
            let message = "The answer has filled its share of ringway.memory.bytes. Ask for fewer resources at a time.";
            Err(ApiError::new(ResponseError::PolicyViolation, message))
        };
        let (error_code, error_message) = admin::error_fields(&result);
        let mut configs: Vec<_> = result.into_iter().flatten().map(|entry| describe(entry, &request)).collect();
        // Entries that the keys leave out count too, because they took as long to make.
        room_bytes = room_bytes.saturating_sub(configs.iter().map(size_bytes).sum());
        if !keys.is_empty() {
            let keys: IndexSet<&StrBytes> = keys.iter().collect();
            configs.retain(|config| keys.contains(&config.name));
        }
        let answer = DescribeConfigsResult::default().with_resource_type(kind).with_resource_name(name.clone());
        response
            .results
            .push(answer.with_error_code(error_code).with_error_message(error_message).with_configs(configs));
    }
    response
}

fn entries(context: &Context, kind: i8, name: &str) -> Result<Vec<ConfigEntry>, ApiError> {
    admin::authorize_settings(context, Operation::DescribeConfigs, kind, name)?;
    let config = context.config_in_force();
    match kind {
        RESOURCE_TOPIC => match context.image().topic(name) {
            Some(topic) => Ok(config.describe_topic(&topic.overrides)),
            None => Err(admin::missing_topic(name)),
        },
        // The empty name asks for the defaults that were set for all brokers while they ran.
        RESOURCE_BROKER if name.is_empty() => {
            Ok(context.image().broker_overrides(None).map(BrokerConfig::describe_cluster).unwrap_or_default())
        }
        RESOURCE_BROKER => admin::check_own_id(context, name).map(|_| config.describe_broker()),
        RESOURCE_LOGGER => loggers::describe(context, name),
        _ => Err(admin::without_settings(kind)),
    }
}

fn describe(entry: ConfigEntry, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let describe_synonym = |synonym: Synonym| {
        DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_string(synonym.name))
            .with_value(synonym.value.map(StrBytes::from_string))
            .with_source(synonym.source as i8)
    };
    let synonyms = if request.include_synonyms { entry.synonyms } else { Vec::new() };
    DescribeConfigsResourceResult::default()
        .with_name(StrBytes::from_string(entry.name))
        .with_value(entry.value.map(StrBytes::from_string))
        .with_read_only(entry.read_only)
        .with_config_source(entry.source as i8)
        .with_is_sensitive(entry.sensitive)
        .with_synonyms(synonyms.into_iter().map(describe_synonym).collect())
        .with_config_type(entry.config_type as i8)
        .with_documentation(entry.doc.filter(|_| request.include_documentation).map(StrBytes::from_static_str))
}

fn size_bytes(config: &DescribeConfigsResourceResult) -> usize {
    let length = |text: &Option<StrBytes>| text.as_ref().map_or(0, |text| text.len());
    let synonyms = config.synonyms.iter().map(|it| size_of_val(it) + it.name.len() + length(&it.value));
    size_of_val(config)
        + config.name.len()
        + length(&config.value)
        + length(&config.documentation)
        + synonyms.sum::<usize>()
}
