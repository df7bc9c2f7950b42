//! Whole clusters in memory: the stories of single faults, and then all of them at random.

mod chaos;
mod world;

use kafka_protocol::ResponseError;

use self::world::World;
use crate::controller::tests::{create, topic};
use crate::controller::{Command, NewTopic, Outcome};
use crate::quorum::*;
use crate::types::NodeId;

fn replicated(name: &str) -> Command {
    create(NewTopic { replication_factor: Some(3), ..topic(name, 3) })
}

fn follower(world: &World) -> usize {
    (world.leader().unwrap() + 1) % 3
}

fn refusal(world: &mut World, index: usize) -> String {
    world.start(index);
    world.run_until(|world| world.machines[index].error.is_some());
    world.machines[index].error.as_ref().unwrap().to_string()
}

#[test]
fn a_cluster_is_founded_only_once_every_voter_is_there_and_takes_the_id_that_any_was_given() {
    let mut world = World::new(1, 1, &[]);
    world.machines[2].setup.cluster_id = Some("given".into());
    [0, 1, 3].into_iter().for_each(|index| world.start(index));
    world.run_for(20_000);
    assert!(world.leaders.is_empty());
    world.start(2);
    world.run_until(World::is_whole);
    assert_eq!(world.node(3).image().cluster_id(), "given");
}

#[test]
fn only_a_node_on_its_own_does_without_ticks() {
    let mut world = World::new(1, 1, &[("controller.quorum.bootstrap.servers", "0:9093")]);
    world.start(0);
    world.run_until(|world| world.node(0).is_at_rest());
    assert!(!world.is_fenced(0, 0));
    world.start(3);
    world.run_until(|world| !world.is_fenced(0, 3));
    assert!(!world.node(0).is_at_rest() && !world.node(3).is_at_rest());
}

#[test]
fn voters_that_were_given_different_ids_found_nothing() {
    let mut world = World::new(1, 0, &[]);
    world.machines[1].setup.cluster_id = Some("one".into());
    world.machines[2].setup.cluster_id = Some("other".into());
    (0..3).for_each(|index| world.start(index));
    world.run_for(20_000);
    assert!(world.leaders.is_empty());
}

#[test]
fn a_killed_node_is_fenced_within_half_a_second_even_if_it_led_the_quorum() {
    for seed in 0..12 {
        let mut world = World::formed(seed, 1, &[]);
        let doomed = [world.leader().unwrap(), follower(&world), 3][seed as usize % 3];
        world.crash(doomed, true);
        let took_ms = world.run_until(|world| world.is_fenced((doomed + 1) % 3, doomed));
        assert!(took_ms <= 500, "seed {seed}: {took_ms} ms");
    }
}

#[test]
fn a_command_that_went_to_a_dead_or_frozen_leader_is_put_to_its_successor() {
    for is_frozen in [false, true] {
        let mut world = World::formed(1, 0, &[]);
        let (doomed, asked) = (world.leader().unwrap(), follower(&world));
        if is_frozen {
            world.machines[doomed].is_frozen = true;
        } else {
            world.crash(doomed, true);
        }
        let outcome = world.call(asked, create(topic("t", 1)));
        assert!(matches!(&outcome, Ok(Outcome::Topics(results)) if results[0].is_ok()), "{outcome:?}");
    }
}

#[test]
fn a_frozen_node_is_fenced_after_its_session_and_on_waking_fences_nobody() {
    let mut world = World::formed(1, 0, &[]);
    let (frozen, other) = (world.leader().unwrap(), follower(&world));
    world.machines[frozen].is_frozen = true;
    let took_ms = world.run_until(|world| world.is_fenced(other, frozen));
    assert!((8500..=9500).contains(&took_ms), "{took_ms} ms");
    let applied = world.node(other).applied_index();
    world.machines[frozen].is_frozen = false;
    world.run_until(World::is_whole);
    assert_eq!(world.node(other).applied_index(), applied + 1, "only its own unfencing");
}

#[test]
fn a_broker_that_speaks_but_cannot_hear_is_fenced() {
    let mut world = World::formed(1, 1, &[]);
    world.cuts = (0..3).map(|voter| (voter, 3)).collect();
    world.run_until(|world| world.is_fenced(0, 3));
}

#[test]
fn slow_disks_cause_no_election_and_no_fence() {
    let mut world = World::formed(1, 1, &[]);
    let terms = world.leaders.clone();
    world.machines.iter_mut().for_each(|machine| machine.sync_ms = 12_000);
    world.call(3, replicated("t")).unwrap();
    world.run_for(30_000);
    assert_eq!(world.leaders, terms);
    assert!(world.node(0).image().topic("t").unwrap().partitions.iter().all(|it| it.partition_epoch.0 == 0));
}

#[test]
fn a_command_waits_out_an_election_and_times_out_without_a_majority() {
    let mut world = World::formed(1, 0, &[]);
    let (leader, survivor) = (world.leader().unwrap(), follower(&world));
    world.crash(leader, true);
    world.run_for(10);
    world.call(survivor, replicated("t")).unwrap();
    assert!(world.node(survivor).image().topic("t").is_some());

    world.crash(3 - leader - survivor, true);
    assert_eq!(world.call(survivor, replicated("u")).unwrap_err().kind, ResponseError::RequestTimedOut);
}

#[test]
fn a_leader_that_crashed_before_its_own_sync_bears_a_late_acknowledgement() {
    let mut world = World::formed(1, 0, &[]);
    let (leader, other) = (world.leader().unwrap(), follower(&world));
    let (term, index) = (world.node(leader).leading_term().unwrap(), world.node(leader).applied_index() + 1);
    world.crash(leader, false);
    world.start(leader);
    let to = world.node(leader).sender().raft_id();
    let body = Body::Raft { to, term, step: Step::Appended { index, mismatch: None, commit: 0 } };
    world.step(leader, other, Input::Message(Message { sender: world.node(other).sender(), body }));
    world.run_until(World::is_whole);
}

#[test]
fn the_only_voter_gives_out_no_producer_ids_in_a_term_that_a_crash_can_undo() {
    let mut world = World::new(1, 1, &[("controller.quorum.bootstrap.servers", "0:9093")]);
    [0, 3].into_iter().for_each(|index| world.start(index));
    world.run_until(|world| !world.is_fenced(0, 3));
    world.run_for(1000);

    // A host that is down refuses no connection, so the broker goes on taking it for the leader.
    world.cut_power(0);
    world.cuts.insert((0, 3));
    world.run_for(15_000);
    world.cuts.clear();

    let token = world.submit(3, Command::AllocateProducerIds);
    world.machines[0].sync_ms = 5000;
    world.start(0);
    world.run_for(1000);
    world.cut_power(0);
    world.machines[0].sync_ms = 10;
    world.start(0);

    let own_block = world.call(0, Command::AllocateProducerIds).unwrap();
    let next_block = world.call(3, Command::AllocateProducerIds).unwrap();
    world.run_until(|world| world.answers.contains_key(&token));
    let first_block = world.answers[&token].as_ref().unwrap();
    assert!(![own_block, next_block].contains(first_block), "{first_block:?} was given out twice");
}

#[test]
fn a_stopping_leader_hands_over_its_partitions_and_the_quorum() {
    let mut world = World::formed(1, 0, &[]);
    let (leader, other) = (world.leader().unwrap(), follower(&world));
    world.call(other, replicated("t")).unwrap();
    world.step(leader, leader, Input::Stop);
    assert!(world.run_until(|world| world.machines[leader].reached.contains(&Milestone::Relieved)) < 500);
    assert_ne!(world.leader().unwrap(), leader);
    let partitions = &world.node(other).image().topic("t").unwrap().partitions;
    assert!(partitions.iter().all(|it| it.leader.is_some() && !it.isr.contains(&NodeId(leader as i32))));
}

#[test]
fn leadership_returns_to_the_preferred_replica_by_setting() {
    let mut world = World::formed(1, 0, &[("leader.imbalance.check.interval.seconds", "5")]);
    world.call(0, replicated("t")).unwrap();
    let moves = vec![("t".to_owned(), vec![(0, Some([2, 1, 0].map(NodeId).into()))])];
    world.call(0, Command::Reassign { moves, may_change_factor: false }).unwrap();
    let leader = |world: &World| world.node(0).image().topic("t").unwrap().partitions[0].leader;
    assert_eq!(leader(&world), Some(NodeId(0)));
    assert!(world.run_until(|world| leader(world) == Some(NodeId(2))) <= 5200);
}

#[test]
fn a_voter_that_lost_its_disk_does_not_vote_until_it_has_replaced_its_old_self() {
    let mut world = World::formed(1, 0, &[]);
    let (leader, wiped) = (world.leader().unwrap(), follower(&world));
    let behind = 3 - leader - wiped;
    world.crash(behind, true);
    world.call(leader, replicated("t")).unwrap();
    [leader, wiped].into_iter().for_each(|index| world.crash(index, true));
    world.wipe(wiped);
    [wiped, behind].into_iter().for_each(|index| world.start(index));
    world.run_for(20_000);
    assert_eq!(world.leader(), None, "together they would forget the topic");

    world.start(leader);
    world.run_until(World::is_whole);
    world.crash(leader, true);
    world.call(wiped, Command::AllocateProducerIds).unwrap();
    assert!(world.node(wiped).image().topic("t").is_some());
}

#[test]
fn a_duplicate_id_and_a_node_of_another_cluster_are_refused_and_harm_nobody() {
    let mut world = World::formed(1, 1, &[]);
    let applied = world.node(0).applied_index();
    for (node_id, is_controller) in [(3, false), (1, false), (0, true), (1, true)] {
        let twin = world.add(node_id, is_controller, &[]);
        assert!(refusal(&mut world, twin).contains(&format!("node.id {node_id}")));
    }
    let stranger = world.add(7, false, &[]);
    world.machines[stranger].setup.cluster_id = Some("other".into());
    assert!(refusal(&mut world, stranger).contains("belongs to cluster other"));
    world.run_for(1000);
    assert!(world.is_whole());
    assert_eq!(world.node(0).applied_index(), applied);
}

#[test]
fn an_unregistered_broker_that_has_left_is_dropped_from_the_quorum() {
    let mut world = World::formed(1, 1, &[]);
    world.crash(3, true);
    world.call(0, Command::UnregisterBroker(NodeId(3))).unwrap();
    world.run_until(World::is_whole);
    assert_eq!(world.node(0).membership().members.len(), 3);
}
