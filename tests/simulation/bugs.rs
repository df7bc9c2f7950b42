//! Planted bugs, and the proof that the checks catch them.
//!
//! Production code has no switches for them. The glue falsifies what goes into a rule or comes out of it, so that the
//! rule acts as it would with the bug.

use ringway::metadata::Image;
use ringway::replica::leader::Brokers;
use ringway::types::{BrokerEpoch, NodeId};

use crate::checks::Broken;
use crate::replica::Context;
use crate::world::{Trace, World};

/// Each bug must be caught by a seed below this. The search ends at the first.
const SEEDS: u64 = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// A new follower cuts its log to its high watermark (before KIP-101).
    TruncatesToWatermark,
    /// All runs of a broker look alike to the leader and to the controller (before KIP-903).
    IgnoresBrokerEpoch,
    /// The high watermark waits only for the ISR that the metadata shows.
    LeavesOutProposed,
    /// The high watermark moves while the ISR is below `min.insync.replicas`.
    CommitsBelowMinIsr,
    /// A broker that crashed registers as if it had synced everything (before KIP-966).
    TrustsUncleanStop,
    /// `acks=all` is answered after the leader's own write.
    AcknowledgesAtWrite,
    /// A new leader knows no producers.
    ForgetsProducers,
    /// A leader opens a transaction without asking its coordinator (before KIP-890).
    SkipsVerification,
    /// A leader appends every copy of a marker.
    AppendsLateMarkers,
    /// The coordinator takes a refused marker for a written one.
    DropsRefusedMarkers,
    /// The coordinator's replies and markers do not wait for its records to commit.
    ActsOnUncommittedState,
    /// `read_committed` reads up to the high watermark.
    ReadsPastStableOffset,
}

/// The brokers, as a leader is shown them.
pub struct SeenBrokers<'a> {
    image: Option<&'a Image>,
    has_epochs: bool,
}

impl<'a> SeenBrokers<'a> {
    pub fn at_tick(context: &Context<'a>) -> Self {
        Self { image: Some(context.image), has_epochs: context.bug != Some(Bug::IgnoresBrokerEpoch) }
    }

    /// A leader that sees no broker at a fetch does not start to wait for a follower that is about to join.
    pub fn at_fetch(context: &Context<'a>) -> Self {
        let image = Some(context.image).filter(|_| context.bug != Some(Bug::LeavesOutProposed));
        Self { image, ..Self::at_tick(context) }
    }

    pub fn epoch(&self, epoch: BrokerEpoch) -> BrokerEpoch {
        if self.has_epochs { epoch } else { BrokerEpoch(0) }
    }
}

impl Brokers for SeenBrokers<'_> {
    fn active_epoch(&self, node: NodeId) -> Option<BrokerEpoch> {
        Some(self.epoch(self.image?.active_epoch(node)?))
    }
}

/// The same seed must pass without the bug, so that nothing else can be the cause.
fn assert_caught(bug: Bug, expected: Broken) {
    let violation = |seed, bug| {
        let mut world = World::new(seed, bug, Trace::Off);
        world.run();
        world.ledger.violation
    };
    let catch = |seed| violation(seed, Some(bug)).filter(|(broken, _)| *broken == expected).map(|(_, it)| (seed, it));
    let (seed, detail) = (0..SEEDS).find_map(catch).unwrap_or_else(|| panic!("no seed below {SEEDS} catches {bug:?}"));
    println!("seed {seed} catches {bug:?}: {detail}");
    assert_eq!(violation(seed, None), None, "seed {seed} fails without the bug too");
}

#[test]
fn truncating_to_the_watermark_is_caught() {
    assert_caught(Bug::TruncatesToWatermark, Broken::Completeness);
}

#[test]
fn ignoring_the_broker_epoch_is_caught() {
    assert_caught(Bug::IgnoresBrokerEpoch, Broken::Completeness);
}

#[test]
fn leaving_proposed_members_out_of_the_watermark_is_caught() {
    assert_caught(Bug::LeavesOutProposed, Broken::Completeness);
}

#[test]
fn committing_below_the_minimum_isr_is_caught() {
    assert_caught(Bug::CommitsBelowMinIsr, Broken::Completeness);
}

#[test]
fn trusting_an_unclean_stop_is_caught() {
    assert_caught(Bug::TrustsUncleanStop, Broken::Completeness);
}

#[test]
fn acknowledging_before_replication_is_caught() {
    assert_caught(Bug::AcknowledgesAtWrite, Broken::Acknowledgement);
}

#[test]
fn forgetting_producers_at_an_election_is_caught() {
    assert_caught(Bug::ForgetsProducers, Broken::Order);
}

#[test]
fn skipping_verification_is_caught() {
    assert_caught(Bug::SkipsVerification, Broken::Isolation);
}

#[test]
fn appending_late_markers_is_caught() {
    assert_caught(Bug::AppendsLateMarkers, Broken::Isolation);
}

#[test]
fn dropping_refused_markers_is_caught() {
    assert_caught(Bug::DropsRefusedMarkers, Broken::Atomicity);
}

#[test]
fn acting_on_uncommitted_coordinator_state_is_caught() {
    assert_caught(Bug::ActsOnUncommittedState, Broken::Atomicity);
}

#[test]
fn reading_past_the_stable_offset_is_caught() {
    assert_caught(Bug::ReadsPastStableOffset, Broken::Isolation);
}
