//! Random faults, and random messages.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError::TopicAlreadyExists;

use super::world::World;
use crate::controller::tests::{create, topic};
use crate::controller::{Command, Outcome};
use crate::quorum::*;

const SNAPSHOT_OFTEN: (&str, &str) = ("metadata.log.max.record.bytes.between.snapshots", "600");

/// Gives what the run led to, for comparison.
fn run_with_faults(seed: u64) -> impl PartialEq + std::fmt::Debug {
    let mut world = World::formed(seed, 1, &[SNAPSHOT_OFTEN]);
    let mut names = BTreeMap::new();
    for round in 0..60 {
        let (index, other) = (world.random.usize(..4), world.random.usize(..4));
        let is_running = world.machines[index].node.is_some();
        match world.random.u8(..12) {
            _ if !is_running => world.start(index),
            0 | 1 => {
                let is_noticed = world.random.bool();
                world.crash(index, is_noticed);
            }
            // One lost disk at a time is what three voters tolerate.
            2 if world.is_whole() && world.machines.iter().all(|machine| machine.node.is_some()) => {
                world.crash(index, true);
                world.wipe(index);
            }
            3 => drop(world.cuts.insert((index, other))),
            4 => world.cuts.clear(),
            5 => world.machines[index].is_frozen ^= true,
            6 => world.machines[index].sync_ms = world.random.choice([10, 10, 200, 1500]).unwrap(),
            7 => (world.loss_percent, world.delay_max_ms) = world.random.choice([(0, 10), (10, 50), (0, 400)]).unwrap(),
            _ => {}
        }
        if world.machines[other].node.is_some() && !world.machines[other].is_frozen {
            let name = format!("t{round}");
            names.insert(world.submit(other, create(topic(&name, 1))), name);
            world.submit(other, Command::AllocateProducerIds);
        }
        let pause_ms = world.random.choice([10, 30, 200, 1500]).unwrap();
        world.run_for(pause_ms);
    }

    (world.cuts, world.loss_percent, world.delay_max_ms) = (Default::default(), 0, 10);
    for index in 0..4 {
        let machine = &mut world.machines[index];
        assert!(machine.error.is_none(), "{:?}", machine.error);
        (machine.is_frozen, machine.sync_ms) = (false, 10);
        if machine.node.is_none() {
            world.start(index);
        }
    }
    world.run_for(2000);
    world.run_until(|world| world.is_whole() && world.machines.iter().all(|machine| machine.node.is_some()));

    let image = world.node(0).image();
    for (token, name) in &names {
        if let Some(Ok(Outcome::Topics(results))) = world.answers.get(token) {
            let stored = image.topic(name).map(|topic| topic.id);
            match &results[0] {
                Ok(topic) => assert_eq!(stored, Some(topic.id), "{name}"),
                // A repeat has met what the first attempt did.
                Err(error) => assert_eq!(stored.is_some(), error.kind == TopicAlreadyExists, "{name}: {error:?}"),
            }
        }
    }
    let mut first_ids = BTreeSet::new();
    for answer in world.answers.values() {
        if let Ok(Outcome::ProducerIds(block)) = answer {
            assert!(first_ids.insert(block.start), "{block:?} was given out twice");
            assert!(block.end <= image.next_producer_id(), "{block:?} is not recorded");
        }
    }
    (world.now_ms, image.to_records(), world.leaders.clone())
}

#[test]
fn through_any_faults_every_answer_stays_true_and_the_cluster_heals() {
    let seeds = std::env::var("QUORUM_SEEDS").map_or(15, |count| count.parse().unwrap());
    let first = std::env::var("QUORUM_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + seeds {
        println!("seed {seed}");
        run_with_faults(seed);
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run_with_faults(1), run_with_faults(1));
}

/// A lie in a well-formed message can corrupt Raft, but must not make it panic.
#[test]
fn no_step_of_raft_makes_a_node_panic() {
    for seed in 0..60 {
        let mut world = World::formed(seed, 0, &[SNAPSHOT_OFTEN]);
        let index = world.random.usize(..3);
        let membership = world.node(index).membership().clone();
        let records = crate::metadata::Record::encode_all(&world.node(index).image().to_records());
        let (mut random, mut node) = (world.random.fork(), world.machines[index].node.take().unwrap());
        let mut unsynced = Vec::new();
        for _ in 0..200 {
            let mut number = || if random.u8(..20) == 0 { u64::MAX - random.u64(..2) } else { random.u64(..12) };
            let (term, a, b) =
                (number(), Position { index: number(), term: number() }, Position { index: number(), term: number() });
            let steps = [
                Step::Append {
                    after: a,
                    entries: vec![(b.term, Payload::Records(Default::default()))],
                    commit: b.index,
                },
                Step::Appended { index: a.index, mismatch: random.bool().then_some(b), commit: a.term },
                Step::Heartbeat { commit: a.index },
                Step::Alive { commit: a.index },
                Step::Campaign { is_trial: random.bool(), is_handover: random.bool(), last: a, commit: b },
                Step::Vote { is_trial: random.bool(), is_granted: random.bool(), commit: b },
                Step::Snapshot(Snapshot {
                    index: a.index,
                    term: a.term,
                    membership: membership.clone(),
                    records: records.clone().into(),
                }),
                Step::TakeOver,
            ];
            let from = (index + random.usize(1..3)) % 3;
            let body =
                Body::Raft { to: membership.members[index].raft_id(), term, step: random.choice(steps).unwrap() };
            let mut inputs = vec![Input::Message(Message { sender: world.node(from).sender(), body }), Input::Tick];
            if random.u8(..3) == 0 {
                inputs.extend(unsynced.drain(..).map(Input::Synced));
            }
            for effect in inputs.into_iter().flat_map(|input| node.step(input).unwrap()) {
                if let Effect::Write(write) = effect {
                    unsynced.extend(write.sync);
                }
            }
        }
    }
}
