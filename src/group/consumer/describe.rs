//! A consumer group as ConsumerGroupDescribe shows it.

use kafka_protocol::messages::TopicName;
use kafka_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup, Member, TopicPartitions};

use super::Consumers;
use crate::group::keep;
use crate::group::scope::Scope;
use crate::group::topics::by_topic;
use crate::types::PartitionId;

const CLASSIC_MEMBER_TYPE: i8 = 0;
const CONSUMER_MEMBER_TYPE: i8 = 1;

impl Consumers {
    pub fn describe(&self, scope: &Scope) -> DescribedGroup {
        let members = self.roster.members.iter().map(|(id, member)| {
            let profile = &member.profile;
            Member::default()
                .with_member_id(id.clone())
                .with_instance_id(profile.instance.clone())
                .with_rack_id(profile.rack.clone())
                .with_member_epoch(member.assignment.epoch)
                .with_client_id(profile.client_id.clone())
                .with_client_host(profile.client_host.clone())
                .with_subscribed_topic_names(profile.topics.iter().cloned().map(TopicName).collect())
                .with_subscribed_topic_regex(Some(profile.pattern.clone().unwrap_or_default()))
                .with_assignment(named(scope, member.assignment.assigned.keys()))
                .with_target_assignment(named(scope, &member.target))
                .with_member_type(if profile.classic.is_some() { CLASSIC_MEMBER_TYPE } else { CONSUMER_MEMBER_TYPE })
        });
        DescribedGroup::default()
            .with_group_state(self.state_name().into())
            .with_group_epoch(self.group_epoch.epoch)
            .with_assignment_epoch(self.target_epoch.epoch)
            .with_assignor_name(self.assignor(scope).name().into())
            .with_members(members.collect())
    }
}

/// Leaves out the topics that have been deleted.
fn named<'a>(scope: &Scope, partitions: impl IntoIterator<Item = &'a PartitionId>) -> Assignment {
    let topics = by_topic(partitions).into_iter().filter_map(|(id, indexes)| {
        let name = TopicName(keep(scope.topics.name_of(id)?));
        Some(TopicPartitions::default().with_topic_id(id.0).with_topic_name(name).with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
