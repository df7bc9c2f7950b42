use std::collections::BTreeMap;

use super::*;

const LAG_MS: u64 = 10_000;

impl Brokers for BTreeMap<i32, i64> {
    fn active_epoch(&self, node: NodeId) -> Option<BrokerEpoch> {
        self.get(&node.0).copied().map(BrokerEpoch)
    }
}

/// Node 1 leading replicas 1, 2 and 3, elected with ten records of which it knows five to be committed.
struct TestLeader {
    leader: Leader,
    partition: Partition,
    brokers: BTreeMap<i32, i64>,
    now: Now,
}

fn nodes(ids: &[i32]) -> std::sync::Arc<[NodeId]> {
    ids.iter().copied().map(NodeId).collect()
}

fn members(proposal: &Proposal) -> Vec<i32> {
    proposal.isr.iter().map(|(node, _)| node.0).collect()
}

impl TestLeader {
    fn new(isr: &[i32], min_insync_replicas: usize) -> Self {
        let (partition, now) = (Partition::new(nodes(&[1, 2, 3]), nodes(isr)), Now::default());
        let settings = LeaderSettings {
            node: NodeId(1),
            broker_epoch: BrokerEpoch(7),
            min_insync_replicas,
            lag_time_max_ms: LAG_MS,
        };
        let log = ElectedLog { high_watermark: Offset(5), end_offset: Offset(10), epoch_start: Offset(10) };
        let leader = Leader::new(now, settings, &partition, log);
        Self { leader, partition, brokers: [(1, 7), (2, 7), (3, 7)].into(), now }
    }

    fn fetch_as(&mut self, replica: i32, epoch: i64, offset: i64) -> Result<Option<Proposal>, ResponseError> {
        let (replica, broker_epoch) = (NodeId(replica), BrokerEpoch(epoch));
        let fetch = FollowerFetch { replica, broker_epoch, offset: Offset(offset), start_offset: Offset(2) };
        self.leader.on_follower_fetch(self.now, fetch, &self.brokers)
    }

    fn fetch(&mut self, replica: i32, offset: i64) -> Option<Proposal> {
        self.fetch_as(replica, 7, offset).unwrap()
    }

    fn wait(&mut self, time_ms: u64) -> Option<Proposal> {
        self.now.monotonic_ms += time_ms;
        self.leader.tick(self.now, &self.brokers)
    }

    fn commit_isr(&mut self, isr: &[i32]) {
        self.partition.isr = nodes(isr);
        self.partition.partition_epoch.0 += 1;
        self.leader.update(self.now, &self.partition, self.leader.settings.min_insync_replicas);
    }

    fn write(&mut self, end_offset: i64) -> i64 {
        self.leader.on_written(Offset(end_offset));
        self.watermark()
    }

    fn watermark(&self) -> i64 {
        self.leader.high_watermark().0
    }
}

#[test]
fn the_watermark_is_the_lowest_end_in_the_isr_and_never_moves_back() {
    let mut test = TestLeader::new(&[1, 2, 3], 1);
    test.fetch(2, 10);
    assert_eq!(test.watermark(), 5);
    test.fetch(3, 8);
    assert_eq!(test.watermark(), 8);
    test.fetch_as(3, 8, 0).unwrap();
    assert_eq!(test.watermark(), 8);
}

#[test]
fn a_new_leader_gives_out_no_watermark_until_it_covers_the_earlier_epochs() {
    let mut test = TestLeader::new(&[1, 2], 1);
    test.fetch(2, 9);
    assert_eq!(test.leader.confirmed_high_watermark(), Err(ResponseError::OffsetNotAvailable));
    test.fetch(2, 10);
    assert_eq!(test.leader.confirmed_high_watermark(), Ok(Offset(10)));
}

#[test]
fn a_lagging_follower_holds_the_watermark_until_the_controller_has_removed_it() {
    let mut test = TestLeader::new(&[1, 2, 3], 2);
    test.fetch(2, 10);
    assert_eq!(test.wait(LAG_MS), None);
    assert_eq!(members(&test.wait(1).unwrap()), [1, 2]);
    assert_eq!((test.wait(1000), test.watermark()), (None, 5));
    test.commit_isr(&[1, 2]);
    assert_eq!(test.watermark(), 10);
}

#[test]
fn an_idle_follower_stays_in_sync_and_has_the_whole_lag_time_for_the_next_record() {
    let mut test = TestLeader::new(&[1, 2], 1);
    test.fetch(2, 10);
    assert_eq!(test.wait(100 * LAG_MS), None);
    test.write(11);
    assert_eq!(test.wait(LAG_MS), None);
    assert_eq!(members(&test.wait(1).unwrap()), [1]);
}

#[test]
fn a_follower_that_is_always_one_fetch_behind_stays_in_sync() {
    let mut test = TestLeader::new(&[1, 2], 1);
    for end in 11..100 {
        test.write(end);
        test.fetch(2, end - 1);
        assert_eq!(test.wait(LAG_MS / 4), None);
    }
}

#[test]
fn a_follower_that_is_always_one_fetch_behind_can_join() {
    let mut test = TestLeader::new(&[1], 1);
    assert_eq!(test.fetch(2, 0), None);
    assert_eq!(test.write(11), 11);
    assert_eq!(test.fetch(2, 10), None);
    assert_eq!(test.write(12), 11);
    assert_eq!(members(&test.fetch(2, 11).unwrap()), [1, 2]);
}

#[test]
fn the_watermark_waits_only_briefly_for_a_follower_that_never_joins() {
    let mut test = TestLeader::new(&[1], 1);
    test.fetch(2, 0);
    test.write(11);
    test.fetch(2, 10);
    test.write(12);
    assert_eq!((test.wait(1000), test.watermark()), (None, 12));
}

#[test]
fn below_the_minimum_the_watermark_stands_still_and_acks_all_is_refused() {
    let mut test = TestLeader::new(&[1], 2);
    assert_eq!(test.write(20), 5);
    assert_eq!(test.leader.admit_acks_all().unwrap_err().kind, ResponseError::NotEnoughReplicas);
    test.fetch(2, 20).unwrap();
    assert_eq!(test.watermark(), 5, "a proposal is not yet a member");
    test.commit_isr(&[1, 2]);
    assert_eq!((test.watermark(), test.leader.admit_acks_all()), (20, Ok(())));
}

#[test]
fn the_minimum_is_at_most_the_number_of_replicas() {
    assert_eq!(TestLeader::new(&[1, 2, 3], 5).leader.admit_acks_all(), Ok(()));
}

#[test]
fn a_follower_joins_only_with_all_that_an_earlier_leader_may_have_committed() {
    let mut test = TestLeader::new(&[1, 2], 1);
    assert_eq!(test.fetch(3, 9), None);
    assert_eq!(test.fetch(3, 10).unwrap().isr[2], (NodeId(3), BrokerEpoch(7)));
}

#[test]
fn a_proposed_member_holds_the_watermark_until_it_is_refused() {
    let mut test = TestLeader::new(&[1], 1);
    let proposal = test.fetch(2, 10).unwrap();
    test.wait(1000);
    assert_eq!(test.write(20), 10);
    test.leader.on_outcome(test.now, &proposal, ProposalOutcome::Refused);
    assert_eq!(test.watermark(), 20);
}

#[test]
fn after_an_unknown_outcome_only_a_new_partition_epoch_releases_the_watermark() {
    let mut test = TestLeader::new(&[1], 1);
    let proposal = test.fetch(2, 10).unwrap();
    test.write(20);
    test.leader.on_outcome(test.now, &proposal, ProposalOutcome::Unknown);
    let retry = test.wait(1000).unwrap();
    test.brokers.remove(&2);
    test.leader.on_outcome(test.now, &retry, ProposalOutcome::Refused);
    assert_eq!((members(&test.wait(1000).unwrap()), test.watermark()), (vec![1], 10));
    test.commit_isr(&[1]);
    assert_eq!((test.wait(1000), test.watermark()), (None, 20));
}

#[test]
fn the_outcome_of_an_older_proposal_changes_nothing() {
    let mut test = TestLeader::new(&[1], 1);
    let old = test.fetch(2, 10).unwrap();
    test.commit_isr(&[1]);
    test.wait(1000).unwrap();
    test.leader.on_outcome(test.now, &old, ProposalOutcome::Refused);
    assert_eq!(test.write(20), 10);
}

#[test]
fn only_the_run_that_is_up_can_join() {
    let mut test = TestLeader::new(&[1], 1);
    test.brokers.insert(2, 8);
    assert_eq!(test.fetch_as(2, 7, 10), Ok(None));
    assert_eq!(test.fetch_as(2, 8, 0), Ok(None));
    assert_eq!(test.fetch_as(2, 7, 10), Err(ResponseError::NotLeaderOrFollower));
    assert_eq!(test.fetch_as(9, 7, 10), Err(ResponseError::UnknownLeaderEpoch));
}

#[test]
fn an_idle_follower_joins_once_it_is_unfenced_without_fetching_again() {
    let mut test = TestLeader::new(&[1], 1);
    test.brokers.remove(&2);
    assert_eq!(test.fetch(2, 10), None);
    test.brokers.insert(2, 7);
    assert_eq!(members(&test.wait(1).unwrap()), [1, 2]);
}

#[test]
fn a_follower_that_was_removed_must_catch_up_before_it_returns() {
    let mut test = TestLeader::new(&[1, 2], 2);
    test.fetch(2, 10);
    test.write(11);
    test.commit_isr(&[1]);
    assert_eq!(test.wait(1), None);
}

#[test]
fn the_low_watermark_leaves_out_brokers_that_are_down() {
    let mut test = TestLeader::new(&[1, 2], 1);
    test.fetch(2, 10);
    assert_eq!(test.leader.low_watermark(Offset(4), &test.brokers), Offset(0));
    test.brokers.remove(&3);
    assert_eq!(test.leader.low_watermark(Offset(4), &test.brokers), Offset(2));
}

#[test]
fn consumers_are_sent_only_to_an_in_sync_follower_that_has_their_offset() {
    let mut test = TestLeader::new(&[1, 2], 1);
    test.fetch(2, 8);
    test.fetch(3, 9);
    let nearby = [1, 8, 9].map(|offset| test.leader.nearby_replica(Offset(offset), |_| true));
    assert_eq!(nearby, [None, Some(NodeId(2)), None]);
}

#[test]
fn a_fetch_that_was_overtaken_does_not_take_back_what_a_later_one_proved() {
    let mut test = TestLeader::new(&[1, 2, 3], 1);
    test.fetch(2, 10);
    test.fetch(2, 6);
    test.fetch(3, 10);
    assert_eq!(test.watermark(), 10);
}
