//! Seeded runs of members of both protocols that come, go, stall and lie, across restarts.

use super::*;
use crate::group::classic::Phase;
use crate::group::state::{Members, State};

const TOPICS: [&str; 3] = ["a", "b", "c"];

/// What must survive a restart. A classic group's members count only while it is stable or empty.
fn durable(state: &State) -> (String, Option<String>) {
    let members = match &state.members {
        Members::Classic(classic) if classic.protocol_type.is_empty() => Some(String::new()),
        Members::Classic(classic) => matches!(classic.phase, Phase::Stable | Phase::Empty)
            .then(|| format!("{:?}", classic.snapshot(classic.settled_ms))),
        // The last field says only whether the topics need another look.
        Members::Consumers(consumers) => format!("{consumers:?}").split("topics_version").next().map(Into::into),
    };
    (format!("{:?}", state.offsets), members)
}

fn durable_group(coordinator: &Coordinator) -> (String, Option<String>) {
    durable(coordinator.states().next().map_or(&State::default(), |(_, state)| state))
}

fn assert_replay_matches(world: &World, seed: u64) {
    let latest: BTreeMap<_, _> = world.log.iter().enumerate().map(|(position, (key, _))| (key, position)).collect();
    let compacted =
        || world.log.iter().enumerate().filter(|(position, (key, _))| latest[key] == *position).map(|(_, one)| one);
    let (offsets, members) = durable_group(&world.coordinator);
    for loaded in [
        world.loaded_from(&world.log),
        world.loaded_from(compacted()),
        world.loaded_from(compacted().filter(|(_, value)| !value.is_empty())),
    ] {
        let replayed = durable_group(&loaded);
        assert_eq!(replayed.0, offsets, "seed {seed}");
        if members.is_some() {
            assert_eq!(replayed.1, members, "seed {seed}");
        }
    }
}

struct Run {
    world: World,
    random: fastrand::Rng,
    classic: Vec<ClassicMember>,
    consumers: Vec<Consumer>,
    /// Requests of classic members whose replies have not been seen yet.
    waiting: Vec<(usize, Token)>,
}

impl Run {
    fn topic(&mut self) -> &'static str {
        TOPICS[self.random.usize(..TOPICS.len())]
    }

    fn instance(&mut self) -> Option<Text> {
        self.random.choice([None, None, Some("x".into()), Some("y".into())]).flatten()
    }

    fn classic_acts(&mut self) {
        let (position, topic) = (self.random.usize(..self.classic.len()), self.topic());
        let member = self.classic[position].clone();
        let request = match self.random.u8(..12) {
            0 => {
                let offer = self.random.choice([&["range"][..], &["sticky", "range"], &["range", "sticky"]]).unwrap();
                self.classic[position] = ClassicMember::new().offering(offer);
                self.classic[position].request.group_instance_id = self.instance();
                self.classic[position].join()
            }
            1 => member.leave(),
            2..6 => member.join(),
            6..9 => member.sync(&self.classic),
            9 => Request::Commit(self.world.commit_request(member.id(), member.generation, topic, 0, 1)),
            _ => member.heartbeat(),
        };
        self.waiting.push((position, self.world.send(request)));
    }

    fn consumer_acts(&mut self) {
        let (position, topic, instance) = (self.random.usize(..self.consumers.len()), self.topic(), self.instance());
        let (member, world) = (&mut self.consumers[position], &mut self.world);
        let nothing = Partitions::new();
        match self.random.u8(..12) {
            0 => {
                *member = Consumer::new(&self.random.u8(..6).to_string());
                member.request.instance_id = instance;
            }
            1 | 2 => _ = member.report(world, -self.random.i32(1..3), &nothing),
            3 => member.request.subscribed_topic_names = Some(vec![TopicName(topic.into())]),
            4 => member.request.subscribed_topic_regex = self.random.choice(["", "a|c", "."]).map(Into::into),
            5 => member.request.server_assignor = self.random.choice(["range", "uniform"]).map(Into::into),
            6 => _ = world.commit(&member.request.member_id, member.epoch(), topic, 1),
            _ if member.epoch() < 0 || member.confirm(world).is_err() => _ = member.report(world, 0, &nothing),
            _ => {}
        }
    }

    fn world_acts(&mut self) {
        let topic = self.topic();
        match self.random.u8(..12) {
            0 => self.world.create_topic(topic, self.random.i32(2..6)),
            1 => self.world.delete_topic(topic),
            2 => {
                self.world.restart();
                self.waiting.clear();
            }
            3 => _ = self.world.send(Request::Delete(GROUP.into())),
            4 => _ = self.world.commit(&Text::default(), -1, topic, 0),
            5 => {
                _ = self
                    .world
                    .send(Request::DeleteOffsets { group: GROUP.into(), topics: vec![(topic.into(), vec![0])] })
            }
            6 => self.world.wait(self.random.u64(..60_000)),
            _ => self.world.wait(self.random.u64(..3000)),
        }
    }

    fn take_replies(&mut self) {
        self.waiting.retain(|(position, token)| {
            let member = &mut self.classic[*position];
            match self.world.replies.remove(token) {
                Some(Ok(Response::Join(joined))) => {
                    (member.request.member_id, member.generation) = (joined.member_id, joined.generation_id);
                }
                Some(Err(UnknownMemberId | FencedInstanceId)) => member.request.member_id = Text::default(),
                Some(_) => {}
                None => return true,
            }
            false
        });
    }
}

#[test]
fn the_log_gives_the_live_state_compacted_or_not_and_in_the_end_nothing_is_left() {
    for seed in 0..40 {
        let delay_ms = ["0", "1000"][seed as usize % 2];
        let mut run = Run {
            world: World::with(&[
                ("group.initial.rebalance.delay.ms", delay_ms),
                ("group.consumer.assignment.interval.ms", delay_ms),
                ("offsets.retention.minutes", "2"),
                ("offsets.retention.check.interval.ms", "50000"),
            ]),
            random: fastrand::Rng::with_seed(seed),
            classic: vec![ClassicMember::new(); 3],
            consumers: ["0", "1"].map(Consumer::new).into(),
            waiting: Vec::new(),
        };
        for step in 0..500 {
            match run.random.u64(..8) {
                0 => run.world_acts(),
                share if share <= seed % 5 => run.consumer_acts(),
                _ => run.classic_acts(),
            }
            run.take_replies();
            if step % 10 == 0 {
                assert_replay_matches(&run.world, seed);
            }
        }
        run.world.wait(3_600_000);
        run.take_replies();
        assert_eq!(run.waiting, [], "seed {seed}: every request is answered");
        assert_eq!((run.world.coordinator.states().count(), run.world.coordinator.size_bytes()), (0, 0), "seed {seed}");
        assert_replay_matches(&run.world, seed);
    }
}

#[test]
fn a_damaged_record_is_an_error_and_an_unknown_type_is_skipped() {
    let mut world = World::new();
    world.form([ClassicMember::new()]);
    Consumer::new("one").confirm(&mut world).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for (key, value) in world.log.iter().filter(|(_, value)| !value.is_empty()) {
        assert_eq!(Record::decode(key, Some(&value[..2])), Err(Malformed));
        for _ in 0..200 {
            let mut damaged = value.clone();
            damaged[random.usize(..value.len())] = random.u8(..);
            _ = Record::decode(key, Some(&damaged));
        }
    }
    assert_eq!(Record::decode(&[0, 99], Some(b"later")), Ok(None));
}
