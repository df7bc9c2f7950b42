//! Moves one member a step towards its target: first it gives up, then it takes the epoch and gains.

use std::collections::BTreeSet;

use super::{Consumers, Member};
use crate::group::Text;
use crate::group::records::{Assignment, ConsumerChange, Owned, Progress};
use crate::group::scope::{Scope, Timer};
use crate::group::topics::Partitions;
use crate::types::{PartitionId, TopicId};

impl Consumers {
    /// `owned` is what the member says that it holds, if it said. Tells whether its partitions changed.
    pub(super) fn reconcile(
        &mut self,
        scope: &mut Scope,
        id: &Text,
        owned: Option<&Partitions>,
        is_resubscribed: bool,
    ) -> bool {
        let member = &self.roster.members[id];
        let current = &member.assignment;
        if current.progress == Progress::Stable && current.epoch == self.target_epoch.epoch && !is_resubscribed {
            return false;
        }
        let next = self.next_assignment(scope, member, owned);
        let is_changed = !next.assigned.keys().eq(current.assigned.keys());
        if next != *current {
            let timer = Timer::Step(id.clone());
            if next.progress != Progress::Revoking {
                scope.timers.cancel(&timer);
            } else if is_changed {
                scope.start(timer, member.profile.rebalance_timeout_ms);
            }
            self.store(scope, ConsumerChange::Assignment(id.clone(), Some(next)));
        }
        if self.is_settled() {
            scope.rebalance_finished(self.group_epoch.epoch, self.roster.members.len());
        }
        is_changed
    }

    fn next_assignment(&self, scope: &Scope, member: &Member, owned: Option<&Partitions>) -> Assignment {
        let current = &member.assignment;
        let holds_any = |partitions: &Owned| partitions.keys().any(|one| owned.is_none_or(|owned| owned.contains(one)));
        // The target may be older than the subscription.
        let subscribed: BTreeSet<TopicId> =
            self.topics_of(&member.profile).filter_map(|name| Some(scope.topics.find(name)?.0)).collect();
        let is_subscribed = |partition: &PartitionId| subscribed.contains(&partition.topic);

        let mut next = current.clone();
        if holds_any(&current.revoking) {
            next.revoking.extend(next.assigned.extract_if(.., |partition, _| !is_subscribed(partition)));
            return next;
        }
        let is_wanted = |partition: &PartitionId| is_subscribed(partition) && member.target.contains(partition);
        next.revoking = next.assigned.extract_if(.., |partition, _| !is_wanted(partition)).collect();
        if holds_any(&next.revoking) {
            return Assignment { progress: Progress::Revoking, ..next };
        }

        next.revoking.clear();
        next.progress = Progress::Stable;
        if next.epoch != self.target_epoch.epoch {
            (next.previous_epoch, next.epoch) = (next.epoch, self.target_epoch.epoch);
        }
        for partition in member.target.iter().filter(|one| is_subscribed(one) && !current.assigned.contains_key(one)) {
            if self.is_held_by_another(member, partition) {
                next.progress = Progress::Waiting;
            } else {
                next.assigned.insert(*partition, next.epoch);
            }
        }
        next
    }

    /// For a partition that is not assigned to `member`.
    pub(super) fn is_held_by_another(&self, member: &Member, partition: &PartitionId) -> bool {
        self.counts.held.get(partition) > usize::from(member.assignment.revoking.contains_key(partition))
    }
}
