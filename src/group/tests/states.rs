//! Every request in every state: who gets which answer, and that a refusal changes nothing.

use super::*;

const STATES: [&str; 9] = [
    "",
    "classic Empty",
    "classic PreparingRebalance",
    "classic CompletingRebalance",
    "classic Stable",
    "consumer Empty",
    "consumer Assigning",
    "consumer Reconciling",
    "consumer Stable",
];

/// A group in `state`, and a sender with the id and generation of its member, or of the one that it had.
fn group_in(state: &str) -> (World, ClassicMember) {
    let interval_ms = if state == "consumer Assigning" { "1000" } else { "0" };
    let mut world = World::with(&[("group.consumer.assignment.interval.ms", interval_ms)]);
    let (mut sender, mut consumer) = (ClassicMember::new(), Consumer::new("one"));
    if state.starts_with("classic") {
        [sender] = world.form([sender]);
    } else {
        if !state.is_empty() {
            world.converge(&mut [&mut consumer]);
        }
        (sender.request.member_id, sender.generation) = ("one".into(), consumer.epoch().max(1));
    }
    match state {
        "classic Empty" => _ = world.send(sender.leave()),
        "classic PreparingRebalance" => _ = ClassicMember::new().send_join(&mut world),
        "classic CompletingRebalance" => _ = sender.join_now(&mut world),
        "consumer Empty" => consumer.leave(&mut world, -1),
        "consumer Assigning" | "consumer Reconciling" => Consumer::new("two").confirm(&mut world).unwrap(),
        _ => {}
    }
    assert_eq!(world.state(), state);
    (world, sender)
}

/// `expected` has an error code for each of [`STATES`].
#[track_caller]
fn check(request: impl Fn(&World, ClassicMember) -> Request, expected: [i16; 9]) {
    let codes = STATES.map(|state| {
        let (mut world, sender) = group_in(state);
        let picture =
            |world: &World| (format!("{:?}", world.coordinator.states().collect::<Vec<_>>()), world.log.len());
        let before = picture(&world);
        let token = world.send(request(&world, sender));
        let code = match world.replies.remove(&token) {
            Some(Err(error)) => error.code(),
            Some(Ok(Response::Leave(members))) => members[0].error_code,
            _ => OK,
        };
        assert!(code == OK || picture(&world) == before, "a refusal changed a group that was {state}");
        code
    });
    assert_eq!(codes, expected);
}

const OK: i16 = 0;
const GENERATION: i16 = 22;
const PROTOCOL: i16 = 23;
const UNKNOWN: i16 = 25;
const BUSY: i16 = 27;
const IN_USE: i16 = 68;
const MISSING: i16 = 69;
const FENCED: i16 = 110;
const STALE: i16 = 113;

fn ahead(sender: ClassicMember) -> ClassicMember {
    ClassicMember { generation: sender.generation + 5, ..sender }
}

fn stranger(mut sender: ClassicMember) -> ClassicMember {
    sender.request.member_id = "stranger".into();
    sender
}

#[test]
fn a_join_in_every_state() {
    check(|_, _| ClassicMember::with_instance("host").join(), [OK; 9]);
    check(|_, _| ClassicMember::new().offering(&[]).join(), [PROTOCOL; 9]);
    check(|_, sender| sender.join(), [UNKNOWN, UNKNOWN, OK, OK, OK, UNKNOWN, OK, OK, OK]);
    check(|_, sender| stranger(sender).join(), [UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, OK, OK, OK]);
}

#[test]
fn a_sync_and_a_heartbeat_in_every_state() {
    for request in [|sender: ClassicMember| sender.sync(&[]), |sender: ClassicMember| sender.heartbeat()] {
        let only_classic =
            |codes: [i16; 3]| [UNKNOWN, UNKNOWN, codes[0], codes[1], codes[2], UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN];
        check(|_, sender| request(sender), only_classic([BUSY, OK, OK]));
        check(|_, sender| request(ahead(sender)), only_classic([GENERATION; 3]));
        check(|_, sender| request(stranger(sender)), [UNKNOWN; 9]);
    }
}

#[test]
fn a_leave_in_every_state() {
    check(|_, sender| sender.leave(), [UNKNOWN, UNKNOWN, OK, OK, OK, UNKNOWN, OK, OK, OK]);
    check(|_, sender| stranger(sender).leave(), [UNKNOWN; 9]);
}

#[test]
fn a_consumer_heartbeat_in_every_state() {
    let beat = |id: &str, epoch| Consumer::new(id).heartbeat(epoch, &Partitions::new());
    let only_consumers = |code| [MISSING, MISSING, MISSING, MISSING, MISSING, UNKNOWN, code, code, code];
    check(|_, _| beat("new", 0), [OK; 9]);
    check(|_, sender| beat(sender.id(), sender.generation), only_consumers(OK));
    check(|_, sender| beat(sender.id(), -1), only_consumers(OK));
    check(|_, sender| beat(sender.id(), sender.generation + 5), only_consumers(FENCED));
    check(|_, sender| beat("stranger", sender.generation), only_consumers(UNKNOWN));
    let mut broken = Consumer::new("new");
    broken.request.subscribed_topic_regex = Some("[".into());
    check(|_, _| broken.heartbeat(0, &Partitions::new()), [InvalidRegularExpression.code(); 9]);
}

#[test]
fn a_commit_in_every_state() {
    let commit = |world: &World, sender: ClassicMember| {
        Request::Commit(world.commit_request(sender.id(), sender.generation, "a", 0, 1))
    };
    check(commit, [MISSING, UNKNOWN, OK, BUSY, OK, UNKNOWN, OK, OK, OK]);
    let refused = [MISSING, UNKNOWN, GENERATION, GENERATION, GENERATION, UNKNOWN, STALE, STALE, STALE];
    check(|world, sender| commit(world, ahead(sender)), refused);
    let standalone = [OK, OK, UNKNOWN, UNKNOWN, UNKNOWN, OK, UNKNOWN, UNKNOWN, UNKNOWN];
    check(|world, _| commit(world, ClassicMember::new()), standalone);
}

#[test]
fn an_offset_fetch_in_every_state() {
    let fetch = |sender: ClassicMember| {
        let request = OffsetFetchRequestGroup::default().with_group_id(group_id()).with_member_epoch(sender.generation);
        Request::Fetch(request.with_member_id(Some(sender.request.member_id)))
    };
    check(|_, sender| fetch(sender), [OK, OK, OK, OK, OK, UNKNOWN, OK, OK, OK]);
    check(|_, sender| fetch(ahead(sender)), [OK, OK, OK, OK, OK, UNKNOWN, STALE, STALE, STALE]);
}

#[test]
fn describing_and_deleting_in_every_state() {
    check(|_, _| Request::Describe(GROUP.into()), [MISSING, OK, OK, OK, OK, MISSING, MISSING, MISSING, MISSING]);
    check(
        |_, _| Request::DescribeConsumers(GROUP.into()),
        [MISSING, MISSING, MISSING, MISSING, MISSING, OK, OK, OK, OK],
    );
    check(|_, _| Request::Delete(GROUP.into()), [MISSING, OK, IN_USE, IN_USE, IN_USE, OK, IN_USE, IN_USE, IN_USE]);
    let delete_offsets = || Request::DeleteOffsets { group: GROUP.into(), topics: vec![("a".into(), vec![0])] };
    check(|_, _| delete_offsets(), [MISSING, OK, OK, OK, OK, OK, OK, OK, OK]);
}
