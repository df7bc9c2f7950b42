//! Rebalances and liveness in classic groups.

use super::*;

/// Lets time pass while `member` keeps sending heartbeats.
fn outlast(world: &mut World, member: &ClassicMember, duration_ms: u64) {
    for _ in 0..duration_ms / 1000 {
        _ = member.beat(world);
        world.wait(1000);
    }
}

#[test]
fn the_first_rebalance_waits_for_as_long_as_members_keep_coming() {
    let mut world = World::with(&[("group.initial.rebalance.delay.ms", "3000")]);
    let first = ClassicMember::new().send_join(&mut world);
    world.wait(2000);
    ClassicMember::new().send_join(&mut world);
    world.wait(3999);
    assert!(world.is_parked(first));
    world.wait(1);
    assert_eq!(world.reply::<JoinGroupResponse>(first).unwrap().members.len(), 2);
}

#[test]
fn the_first_rebalance_waits_no_longer_than_the_rebalance_timeout() {
    let mut world = World::with(&[("group.initial.rebalance.delay.ms", "3000")]);
    let first = ClassicMember::new().send_join(&mut world);
    for _ in 0..REBALANCE_MS / 2000 {
        assert!(world.is_parked(first));
        ClassicMember::new().send_join(&mut world);
        world.wait(2000);
    }
    assert!(!world.is_parked(first));
}

#[test]
fn a_silent_member_is_evicted_and_the_history_says_why() {
    let mut world = World::new();
    let [mut one, silent] = world.form([ClassicMember::new(), ClassicMember::new()]);
    outlast(&mut world, &one, SESSION_MS - 1000);
    assert_eq!(one.beat(&mut world), Ok(()));
    world.wait(1000);
    assert_eq!((one.beat(&mut world), silent.beat(&mut world)), (Err(RebalanceInProgress), Err(UnknownMemberId)));
    world.wait(250);
    world.rebalance(std::slice::from_mut(&mut one));

    let cause = format!("member {}: no heartbeat for 10 s; session.timeout.ms is 10 s", silent.id());
    let rebalanced = format!("rebalanced in 0.25 s to generation 3 with 1 member; trigger: {cause}");
    assert_eq!(world.history()[2..], [format!("removed {cause}"), rebalanced]);
}

#[test]
fn a_member_that_does_not_rejoin_is_evicted_while_one_that_waits_is_kept() {
    let mut world = World::new();
    let [mut waiting, stuck] = world.form([ClassicMember::new(), ClassicMember::new()]);
    let join = waiting.send_join(&mut world);
    outlast(&mut world, &stuck, REBALANCE_MS);
    assert_eq!(waiting.receive_join(&mut world, join).members.len(), 1);
    assert!(world.has_noted("did not rejoin within max.poll.interval.ms, 30 s"));
}

#[test]
fn a_leader_that_never_syncs_is_evicted_while_a_follower_that_waits_is_kept() {
    let mut world = World::new();
    let ([mut leader], mut follower) = (world.form([ClassicMember::new()]), ClassicMember::new());
    let join = follower.send_join(&mut world);
    leader.join_now(&mut world);
    follower.receive_join(&mut world, join);
    let sync = world.send(follower.sync(&[]));
    outlast(&mut world, &leader, REBALANCE_MS);
    assert_eq!(world.reply::<SyncGroupResponse>(sync), Err(RebalanceInProgress));
    assert_eq!(follower.join_now(&mut world).leader, *follower.id());
}

#[test]
fn a_repeated_join_answers_the_one_that_it_replaces() {
    let mut world = World::new();
    let [mut one, _] = world.form([ClassicMember::new(), ClassicMember::new()]);
    let (first, second) = (one.send_join(&mut world), one.send_join(&mut world));
    assert_eq!(world.reply::<JoinGroupResponse>(first), Err(RebalanceInProgress));
    assert!(world.is_parked(second));
}

#[test]
fn the_members_vote_among_the_protocols_that_all_offer() {
    let mut world = World::new();
    let offers = [&["a", "b"][..], &["b", "a", "b"], &["c", "b", "a"]];
    let [_, mut follower, _] = world.form(offers.map(|names| ClassicMember::new().offering(names)));
    assert_eq!(follower.join_now(&mut world).protocol_name, Some("b".into()));
    let stranger = ClassicMember::new().offering(&["c"]);
    assert_eq!(world.ask::<JoinGroupResponse>(stranger.join()), Err(InconsistentGroupProtocol));
}

#[test]
fn a_restarted_static_member_takes_over_without_a_rebalance_even_in_a_full_group() {
    let mut world = World::with(&[("group.max.size", "1")]);
    let [old] = world.form([ClassicMember { share: "share".into(), ..ClassicMember::with_instance("host") }]);
    let mut new = ClassicMember::with_instance("host");
    let joined = new.join_now(&mut world);
    assert_eq!((joined.generation_id, joined.skip_assignment), (old.generation, true));
    world.restart();
    assert_eq!(world.ask::<SyncGroupResponse>(new.sync(&[])).unwrap().assignment, "share");
    assert_eq!(old.beat(&mut world), Err(FencedInstanceId));
    assert_eq!(world.ask::<JoinGroupResponse>(ClassicMember::new().join()), Err(GroupMaxSizeReached));
}

#[test]
fn a_stable_group_survives_a_restart_and_its_sessions_start_again() {
    let mut world = World::new();
    let [one, _] = world.form([ClassicMember::new(), ClassicMember::new()]);
    world.wait(SESSION_MS - 1);
    world.restart();
    world.wait(SESSION_MS - 1);
    assert_eq!(one.beat(&mut world), Ok(()));
    world.wait(1);
    assert_eq!(one.beat(&mut world), Err(RebalanceInProgress));
}

#[test]
fn the_history_quotes_a_leavers_reason_on_one_line() {
    let mut world = World::new();
    let [one] = world.form([ClassicMember::new()]);
    world.send(one.leave());
    assert_eq!(world.state(), "classic Empty");
    assert!(world.has_noted("left (its reason: shutting down)"));
}
