//! UpdateFeatures. Each feature has the one level whose behaviour Ringway has, so only asking for that succeeds.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::Context;
use super::api_versions::FEATURES;
use crate::security::{Operation, Resource};

pub const VERSIONS: RangeInclusive<i16> = 0..=2;
const RESULTS_UNTIL: i16 = 1;
/// An upgrade, a safe downgrade and an unsafe one.
const UPGRADE_TYPES: RangeInclusive<i8> = 1..=3;
/// Apache's other features, which are off here.
const DISABLED: [(&str, i16); 3] = [("kraft.version", 0), ("share.version", 0), ("streams.version", 0)];

pub async fn handle(context: &Context, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let mut response = UpdateFeaturesResponse::default().with_error_message(None);
    if let Err(error) = context.authorize(Operation::Alter, Resource::Cluster) {
        return response.with_error_code(error.code());
    }
    if let Some(problem) = request.feature_updates.iter().find_map(problem) {
        let message = format!("The update failed for all features since the following feature had an error: {problem}");
        return response
            .with_error_code(ResponseError::InvalidUpdateVersion.code())
            .with_error_message(Some(message.into()));
    }
    if context.version <= RESULTS_UNTIL {
        let result = |feature| UpdatableFeatureResult::default().with_feature(feature).with_error_message(None);
        response.results = request.feature_updates.into_iter().map(|update| result(update.feature)).collect();
    }
    response
}

fn problem(update: &FeatureUpdateKey) -> Option<String> {
    let (name, wanted) = (update.feature.as_str(), update.max_version_level);
    let cause = match FEATURES.into_iter().chain(DISABLED).find(|(known, _)| *known == name) {
        _ if !UPGRADE_TYPES.contains(&update.upgrade_type) => "There is no such upgrade type.".to_owned(),
        None => "There is no such feature.".to_owned(),
        Some((_, level)) if level != wanted => format!("Ringway supports only level {level}."),
        Some(_) => return None,
    };
    Some(format!("Invalid update version {wanted} for feature {name:.100}. {cause}"))
}
