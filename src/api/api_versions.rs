//! ApiVersions: which requests a broker serves, and which of Apache's features the cluster has.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, ProduceRequest};
use kafka_protocol::protocol::Request;

use super::{Context, SERVED};
use crate::shard::Shard;

pub const VERSIONS: RangeInclusive<i16> = 0..=4;
const NAMES_SOFTWARE_SINCE: i16 = 3;
/// Apache's features, each at the level whose behaviour Ringway has. None can be changed. Level 27 is 4.1-IV1.
pub const FEATURES: [(&str, i16); 4] = [
    ("eligible.leader.replicas.version", 1),
    ("group.version", 1),
    ("metadata.version", 27),
    ("transaction.version", 2),
];

pub async fn handle(context: &Context, request: ApiVersionsRequest) -> ApiVersionsResponse {
    answer(context.shard, context.version, &request)
}

/// There is no request if its version is unknown.
pub fn versions_before_login(shard: &Shard, version: i16, request: Option<ApiVersionsRequest>) -> ApiVersionsResponse {
    request.map_or_else(unsupported_version, |request| answer(shard, version, &request))
}

fn answer(shard: &Shard, version: i16, request: &ApiVersionsRequest) -> ApiVersionsResponse {
    let software = [&request.client_software_name, &request.client_software_version];
    if version >= NAMES_SOFTWARE_SINCE && !software.into_iter().all(|text| is_software_label(text)) {
        return ApiVersionsResponse::default().with_error_code(ResponseError::InvalidRequest.code());
    }
    let mut api_keys: Vec<_> = SERVED.iter().map(|(key, versions)| advertise(*key, versions)).collect();
    api_keys.sort_by_key(|api| api.api_key);
    let mut response = ApiVersionsResponse::default().with_api_keys(api_keys);
    if version >= NAMES_SOFTWARE_SINCE {
        response.finalized_features_epoch = shard.view().image.feature_level().into();
        for (name, level) in FEATURES {
            let supported = SupportedFeatureKey::default().with_name(name.into());
            response.supported_features.push(supported.with_min_version(level).with_max_version(level));
            let finalized = FinalizedFeatureKey::default().with_name(name.into());
            response.finalized_features.push(finalized.with_min_version_level(level).with_max_version_level(level));
        }
    }
    response
}

/// The answer, at version 0, that tells a newer client which version to ask again with.
pub fn unsupported_version() -> ApiVersionsResponse {
    ApiVersionsResponse::default()
        .with_error_code(ResponseError::UnsupportedVersion.code())
        .with_api_keys(vec![advertise(ApiVersionsRequest::KEY, &VERSIONS)])
}

fn advertise(key: i16, versions: &RangeInclusive<i16>) -> ApiVersion {
    // Like Apache, claim Produce from version 0: older librdkafka stops compressing if it does not see that.
    let oldest = if key == ProduceRequest::KEY { 0 } else { *versions.start() };
    ApiVersion::default().with_api_key(key).with_min_version(oldest).with_max_version(*versions.end())
}

/// Letters and digits, with dots and dashes allowed between them.
fn is_software_label(text: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|character| is_plain(character) || matches!(character, '.' | '-'))
}
