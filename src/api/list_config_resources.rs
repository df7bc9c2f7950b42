//! ListConfigResources: the things that DescribeConfigs can be asked about.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::Context;
use super::admin::{RESOURCE_BROKER, RESOURCE_GROUP, RESOURCE_LOGGER, RESOURCE_TOPIC, text};
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=1;

/// Client metrics subscriptions and groups. Apache knows these types, and here neither has settings.
const RESOURCES_WITHOUT_SETTINGS: [i8; 2] = [16, RESOURCE_GROUP];

pub async fn handle(context: &Context, request: ListConfigResourcesRequest) -> ListConfigResourcesResponse {
    let mut response = ListConfigResourcesResponse::default();
    if let Err(error) = context.authorize(Operation::DescribeConfigs, Resource::Cluster) {
        return response.with_error_code(error.code());
    }
    let kinds = request.resource_types;
    let is_known = |kind| {
        matches!(kind, RESOURCE_TOPIC | RESOURCE_BROKER | RESOURCE_LOGGER) || RESOURCES_WITHOUT_SETTINGS.contains(&kind)
    };
    if !kinds.iter().copied().all(is_known) {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }

    // Version 0 lists only client metrics subscriptions.
    let is_asked = |kind| context.version > 0 && (kinds.is_empty() || kinds.contains(&kind));
    let resource = |kind, name: &str| ConfigResource::default().with_resource_type(kind).with_resource_name(text(name));
    let (image, resources) = (context.image(), &mut response.config_resources);
    for kind in [RESOURCE_LOGGER, RESOURCE_BROKER].into_iter().filter(|kind| is_asked(*kind)) {
        resources.extend(image.brokers().map(|broker| resource(kind, &broker.id.to_string())));
    }
    if is_asked(RESOURCE_TOPIC) {
        resources.extend(image.topics().map(|topic| resource(RESOURCE_TOPIC, &topic.name)));
    }
    response
}
