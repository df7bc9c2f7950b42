//! Floods do not grow a coordinator without bound.

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;

use super::*;
use crate::group::limits::{HISTORY_MAX_EVENTS, MEMBERS_MAX_BYTES, PENDING_IDS_MAX};

#[test]
fn ids_that_are_never_used_are_capped_and_then_forgotten_with_their_group() {
    let mut world = World::new();
    let join = |world: &mut World| world.ask::<JoinGroupResponse>(ClassicMember::new().join());
    (0..PENDING_IDS_MAX).for_each(|_| drop(join(&mut world).unwrap()));
    assert_eq!(join(&mut world), Err(CoordinatorNotAvailable));
    world.wait(SESSION_MS);
    assert_eq!((world.coordinator.size_bytes(), world.log.len()), (0, 0));
}

#[test]
fn a_full_coordinator_refuses_new_groups_serves_old_ones_and_recovers_as_they_expire() {
    let mut world = World::with(&[("ringway.group.memory.bytes", "2000000"), ("offsets.retention.minutes", "1")]);
    let commit = |world: &mut World, number: usize| {
        let commit = world.commit_request(&Text::default(), -1, "a", 0, 1);
        world.ask::<()>(Request::Commit(Commit { group: keep(&number.to_string()), ..commit }))
    };
    let refused = (0..).find(|number| commit(&mut world, *number).is_err()).unwrap();
    assert!(world.coordinator.size_bytes().abs_diff(2_000_000 / 8 * 7) < 10_000);
    assert_eq!((commit(&mut world, 0), commit(&mut world, refused)), (Ok(()), Err(CoordinatorNotAvailable)));
    assert_eq!(Consumer::new("one").confirm(&mut world), Err(CoordinatorNotAvailable));
    world.wait(world.config.offsets_retention_check_interval_ms);
    assert_eq!(world.coordinator.size_bytes(), 0);
}

#[test]
fn an_assignment_that_would_grow_waits_while_the_coordinator_is_full() {
    let mut world = World::with(&[("ringway.group.memory.bytes", "2000000")]);
    let mut consumer = Consumer::new("one");
    let mut settled_bytes = |world: &mut World, partitions| {
        world.create_topic("a", partitions);
        for _ in 0..3 {
            world.wait(world.config.consumer_assignment_interval_ms as u64);
            consumer.confirm(world).unwrap();
        }
        world.coordinator.size_bytes()
    };
    let full_bytes = settled_bytes(&mut world, 11_000);
    assert!(full_bytes > 2_000_000);
    assert_eq!(settled_bytes(&mut world, 20_000), full_bytes);
    assert!(settled_bytes(&mut world, 10) < 20_000);
}

#[test]
fn a_full_coordinator_still_hands_on_the_partitions_of_a_member_that_left() {
    let mut world = World::with(&[("ringway.group.memory.bytes", "2000000")]);
    let (mut stayer, mut leaver) = (Consumer::new("stayer"), Consumer::new("leaver"));
    world.converge(&mut [&mut stayer, &mut leaver]);
    world.create_topic("a", 40_000);
    let settle = |world: &mut World, members: &mut [&mut Consumer]| {
        for _ in 0..3 {
            world.wait(world.config.consumer_assignment_interval_ms as u64);
            members.iter_mut().for_each(|member| member.confirm(world).unwrap());
        }
    };
    settle(&mut world, &mut [&mut stayer, &mut leaver]);
    leaver.leave(&mut world, -1);
    assert!(world.coordinator.size_bytes() > 2_000_000);
    settle(&mut world, &mut [&mut stayer]);
    assert_eq!(stayer.assigned.len(), 40_000);
}

#[test]
fn a_member_with_too_much_metadata_is_refused() {
    let mut world = World::new();
    let mut huge = ClassicMember::with_instance("host");
    huge.request.protocols[0].metadata = vec![0; MEMBERS_MAX_BYTES].into();
    assert_eq!(world.ask::<JoinGroupResponse>(huge.join()), Err(GroupMaxSizeReached));
    assert_eq!(world.state(), "");
}

#[test]
fn the_history_keeps_only_the_latest_events() {
    let mut world = World::new();
    let mut members = world.form([ClassicMember::new()]);
    (0..99).for_each(|_| world.rebalance(&mut members));
    assert_eq!(world.history().len(), HISTORY_MAX_EVENTS);
    assert!(world.history().last().unwrap().contains("generation 100"));
}

#[test]
fn asking_for_one_offset_many_times_gets_its_metadata_once() {
    let mut world = World::new();
    world.commit(&Text::default(), -1, "a", 0).unwrap();
    let topic = OffsetFetchRequestTopics::default().with_name(TopicName("a".into())).with_partition_indexes(vec![0; 9]);
    let request = OffsetFetchRequestGroup::default().with_group_id(group_id()).with_topics(Some(vec![topic]));
    assert_eq!(world.ask::<Vec<OffsetFetchResponseTopics>>(Request::Fetch(request)).unwrap()[0].partitions.len(), 1);
}
