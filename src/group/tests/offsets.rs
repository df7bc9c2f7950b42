//! How long offsets are kept.

use super::*;

const MINUTE_MS: u64 = 60_000;

fn short_retention() -> World {
    let mut world = World::with(&[("offsets.retention.minutes", "1"), ("offsets.retention.check.interval.ms", "1000")]);
    world.create_topic("b", 1);
    world
}

#[test]
fn a_standalone_offset_expires_after_its_commit_and_the_group_with_the_last_one() {
    let mut world = short_retention();
    world.commit(&Text::default(), -1, "a", 0).unwrap();
    world.wait(MINUTE_MS / 2);
    world.commit(&Text::default(), -1, "a", 1).unwrap();
    world.wait(MINUTE_MS / 2);
    assert_eq!(world.committed(), ["a-1"]);
    world.wait(MINUTE_MS / 2);
    assert_eq!((world.state(), world.coordinator.size_bytes()), (String::new(), 0));
}

#[test]
fn a_subscribed_topics_offsets_are_kept_until_the_group_has_been_empty_for_the_retention() {
    let mut world = short_retention();
    let [one] = world.form([ClassicMember::new()]);
    ["a", "b"].into_iter().for_each(|topic| world.commit(one.id(), one.generation, topic, 0).unwrap());
    for _ in 0..30 {
        world.wait(SESSION_MS / 2);
        one.beat(&mut world).unwrap();
    }
    world.send(one.leave());
    world.restart();
    world.wait(MINUTE_MS - 1000);
    assert_eq!(world.committed(), ["a-0"]);
    world.wait(1000);
    assert_eq!(world.state(), "");
}

#[test]
fn an_old_client_chooses_its_own_retention() {
    let mut world = short_retention();
    let commit = Commit { retention_ms: Some(5000), ..world.commit_request(&Text::default(), -1, "a", 0, 1) };
    world.ask::<()>(Request::Commit(commit)).unwrap();
    world.restart();
    world.wait(4000);
    assert_eq!(world.committed(), ["a-0"]);
    world.wait(1000);
    assert!(world.committed().is_empty());
}

#[test]
fn offsets_do_not_outlive_their_topic_even_if_it_was_replaced_while_the_broker_was_down() {
    let mut world = short_retention();
    ["a", "b"].into_iter().for_each(|topic| world.commit(&Text::default(), -1, topic, 0).unwrap());
    world.create_topic("a", 4);
    world.restart();
    assert!(world.log.last().unwrap().1.is_empty(), "a tombstone");
    assert_eq!(world.committed(), ["b-0"]);
}

#[test]
fn an_offset_is_stored_in_apaches_layout() {
    let mut world = World::new();
    world.commit(&Text::default(), -1, "a", 3).unwrap();
    let (time, topic) = (world.now.wall_ms.to_be_bytes(), world.topics.find("a").unwrap().0);
    let value = [&b"\0\x04\0\0\0\0\0\0\0\x2a\0\0\0\x07\x05note"[..], &time, b"\x01\0\x10", topic.0.as_bytes()].concat();
    assert_eq!(world.log, [(b"\0\x01\0\x05group\0\x01a\0\0\0\x03".to_vec(), value)]);
}
