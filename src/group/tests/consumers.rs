//! Reconciliation in consumer groups, and moving between the protocols.

use super::*;
use crate::group::embedded::{read_assignment, write_assignment};

/// One member that holds all of "a", and a second that has just joined.
fn owner_and_newcomer(world: &mut World) -> (Consumer, Consumer) {
    let (mut owner, mut newcomer) = (Consumer::new("owner"), Consumer::new("newcomer"));
    world.converge(&mut [&mut owner]);
    newcomer.confirm(world).unwrap();
    (owner, newcomer)
}

#[test]
fn a_partition_moves_only_once_its_revocation_is_confirmed() {
    let mut world = World::new();
    let (mut owner, mut newcomer) = owner_and_newcomer(&mut world);
    let (epoch, everything) = (owner.epoch(), owner.assigned.clone());
    for _ in 0..2 {
        owner.report(&mut world, epoch, &everything).unwrap();
        newcomer.confirm(&mut world).unwrap();
        assert_eq!((owner.epoch(), owner.assigned.len(), newcomer.assigned.len()), (epoch, 2, 0));
        world.restart();
    }
    world.converge(&mut [&mut owner, &mut newcomer]);
    assert_eq!((owner.epoch(), newcomer.assigned.len()), (epoch + 1, 2));
}

#[test]
fn a_member_that_never_revokes_is_evicted_and_so_is_a_silent_one() {
    let mut world = World::new();
    let (mut owner, mut newcomer) = owner_and_newcomer(&mut world);
    owner.confirm(&mut world).unwrap();
    world.wait(REBALANCE_MS);
    assert_eq!(owner.confirm(&mut world), Err(UnknownMemberId));
    world.converge(&mut [&mut newcomer]);
    world.wait(CONSUMER_SESSION_MS);
    assert_eq!(world.state(), "consumer Empty");
    assert!(world.has_noted("owner: did not give up its revoked partitions within max.poll.interval.ms, 30 s"));
    assert!(world.has_noted("newcomer: no heartbeat for 45 s; group.consumer.session.timeout.ms is 45 s"));
    assert!(world.has_noted("rebalanced in 30 s to generation 4 with 1 member; trigger: member newcomer: joined"));
}

#[test]
fn an_older_epoch_may_commit_only_what_it_has_held_ever_since() {
    let mut world = World::new();
    let (mut owner, mut newcomer) = owner_and_newcomer(&mut world);
    let old_epoch = owner.epoch();
    world.converge(&mut [&mut owner, &mut newcomer]);
    let (kept, lost) = (owner.assigned.first().unwrap().index, newcomer.assigned.first().unwrap().index);
    newcomer.leave(&mut world, -1);
    world.converge(&mut [&mut owner]);
    assert_eq!(world.commit(&"owner".into(), old_epoch, "a", kept), Ok(()));
    assert_eq!(world.commit(&"owner".into(), old_epoch, "a", lost), Err(StaleMemberEpoch));
}

#[test]
fn one_run_of_the_assignor_serves_a_burst_of_joins() {
    let mut world = World::with(&[("group.consumer.assignment.interval.ms", "1000")]);
    world.create_topic("a", 400);
    let mut members: Vec<_> = (0..200).map(|number| Consumer::new(&number.to_string())).collect();
    members.iter_mut().for_each(|member| member.confirm(&mut world).unwrap());
    assert_eq!(world.state(), "consumer Assigning");
    world.wait(1000);
    world.converge(&mut members.iter_mut().collect::<Vec<_>>());
    assert!(members.iter().all(|member| member.assigned.len() == 2));
    assert!(world.log.len() < 8 * members.len(), "{} records", world.log.len());
}

#[test]
fn a_pattern_follows_topics_as_they_come_and_go() {
    let mut world = World::new();
    let mut one = Consumer::new("one");
    one.request.subscribed_topic_regex = Some("log.*".into());
    world.converge(&mut [&mut one]);
    world.create_topic("logs", 3);
    world.converge(&mut [&mut one]);
    assert_eq!(one.assigned.len(), 7);
    world.delete_topic("a");
    world.restart();
    world.converge(&mut [&mut one]);
    assert_eq!(one.assigned.len(), 3);
}

#[test]
fn a_static_member_is_replaced_only_once_it_has_stepped_out() {
    let mut world = World::new();
    let [mut old, mut new] = ["old", "new"].map(Consumer::new);
    (old.request.instance_id, new.request.instance_id) = (Some("host".into()), Some("host".into()));
    world.converge(&mut [&mut old]);
    let before = (old.epoch(), old.assigned.clone());
    assert_eq!(new.confirm(&mut world), Err(UnreleasedInstanceId));
    old.leave(&mut world, -2);
    new.confirm(&mut world).unwrap();
    assert_eq!((new.epoch(), new.assigned), before);
    assert_eq!(world.commit(&"new".into(), 0, "a", 0), Ok(()), "it has held the partition since it joined");
}

#[test]
fn a_member_that_subscribes_to_nothing_disturbs_nobody() {
    let mut world = World::new();
    let [mut first, mut reader, mut second] = ["first", "reader", "second"].map(Consumer::new);
    for idle in [&mut first, &mut second] {
        idle.request.subscribed_topic_names = Some(Vec::new());
    }
    first.confirm(&mut world).unwrap();
    assert_eq!(first.epoch(), 1);
    world.converge(&mut [&mut first, &mut reader]);
    second.confirm(&mut world).unwrap();
    world.restart();
    assert_eq!((second.epoch(), &*world.state()), (reader.epoch(), "consumer Stable"));
}

#[test]
fn the_consumer_protocol_can_be_turned_off() {
    let mut world = World::with(&[("group.coordinator.rebalance.protocols", "classic")]);
    world.form([ClassicMember::new()]);
    assert_eq!(Consumer::new("one").confirm(&mut world), Err(UnsupportedVersion));
    let token = world.send(Request::DescribeConsumers(GROUP.into()));
    assert!(matches!(world.replies[&token], Err(UnsupportedVersion)));
    assert_eq!(world.state(), "classic Stable");
}

#[test]
fn a_classic_newcomer_is_given_an_id_before_its_subscription_is_read_unless_the_group_is_full() {
    let mut world = World::with(&[("group.consumer.max.size", "2")]);
    Consumer::new("one").confirm(&mut world).unwrap();
    let mut garbled = ClassicMember::new();
    garbled.request.protocols[0].metadata = Bytes::new();
    let token = garbled.send_join(&mut world);
    assert_eq!(world.reply::<JoinGroupResponse>(token), Err(InconsistentGroupProtocol));
    Consumer::new("two").confirm(&mut world).unwrap();
    assert_eq!(world.ask::<JoinGroupResponse>(ClassicMember::new().join()), Err(GroupMaxSizeReached));
}

/// A classic group whose one member holds all of "a".
fn classic_owner(world: &mut World) -> ClassicMember {
    let topic = world.topics.find("a").unwrap().0;
    let everything: Partitions = (0..4).map(|index| PartitionId { topic, index }).collect();
    let share = write_assignment(&subscription("a"), &everything, &world.topics);
    let [member] = world.form([ClassicMember { share, ..ClassicMember::with_instance("host") }]);
    member
}

#[test]
fn a_live_group_moves_to_the_consumer_protocol_and_back_with_its_offsets() {
    let mut world = World::new();
    let (mut old, mut new) = (classic_owner(&mut world), Consumer::new("new"));
    world.commit(old.id(), old.generation, "a", 0).unwrap();
    new.confirm(&mut world).unwrap();
    assert_eq!((new.assigned.len(), old.beat(&mut world)), (0, Err(RebalanceInProgress)));

    old.join_now(&mut world);
    let synced: SyncGroupResponse = world.ask(old.sync(&[])).unwrap();
    world.converge(&mut [&mut new]);
    let (kept, _) = read_assignment(&synced.assignment, &world.topics).unwrap();
    assert_eq!((kept.len(), new.assigned.difference(&kept).count()), (2, 2));

    new.leave(&mut world, -1);
    assert_eq!(world.state(), "classic PreparingRebalance");
    assert_eq!(old.join_now(&mut world).leader, *old.id());
    assert_eq!(world.committed(), ["a-0"]);
}

#[test]
fn a_static_member_changes_protocol_in_either_direction_without_a_rebalance() {
    let mut world = World::new();
    let old = classic_owner(&mut world);
    let mut new = Consumer::new("new");
    new.request.instance_id = Some("host".into());
    new.confirm(&mut world).unwrap();
    assert_eq!((new.epoch(), new.assigned.len()), (old.generation, 4));

    let mut rolled_back = ClassicMember::with_instance("host");
    rolled_back.join_now(&mut world);
    assert_eq!(world.state(), "classic Stable");
    let synced: SyncGroupResponse = world.ask(rolled_back.sync(&[])).unwrap();
    assert_eq!(read_assignment(&synced.assignment, &world.topics).unwrap().0, new.assigned);
}

#[test]
fn an_upgrade_shares_out_the_partitions_that_the_classic_leader_had_not_seen() {
    let mut world = World::new();
    classic_owner(&mut world);
    world.topics.0.get_mut("a").unwrap().1 = 6;
    let mut new = Consumer::new("new");
    new.request.instance_id = Some("host".into());
    new.confirm(&mut world).unwrap();
    assert_eq!(new.assigned.len(), 6);
}

#[test]
fn a_group_is_not_upgraded_against_the_policy_or_with_bytes_that_cannot_be_read() {
    let huge_count = Bytes::from_static(&[0, 0, 0x7f, 0xff, 0xff, 0xff]);
    for (policy, share) in [("downgrade", Bytes::new()), ("upgrade", huge_count)] {
        let mut world = World::with(&[("group.consumer.migration.policy", policy)]);
        let [old] = world.form([ClassicMember { share, ..ClassicMember::new() }]);
        assert_eq!(Consumer::new("new").confirm(&mut world), Err(GroupIdNotFound));
        assert_eq!(old.beat(&mut world), Ok(()));
    }
}
