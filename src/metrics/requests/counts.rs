//! Copies a shard's counts of requests, in a form in which those of several shards can be added.

use std::collections::BTreeMap;

use super::{Counters, Kind, STAGES, requests};
use crate::metrics::figures::RequestFigures;
use crate::metrics::{Spread, Window};

/// The requests of one shard or of several.
#[derive(Default)]
pub struct RequestCounts(BTreeMap<Kind, Counts>);

#[derive(Clone, Default)]
struct Counts {
    versions: BTreeMap<i16, u64>,
    errors: BTreeMap<i16, u64>,
    per_second: f64,
    in_flight: usize,
    /// The stages, and then the totals of the window.
    spreads: [Spread; STAGES + 1],
}

impl Counts {
    fn of(counters: &Counters, window: Window) -> Self {
        let is_seen = |(_, count): &(i16, u64)| *count > 0;
        let spread = |stage: usize| match counters.stages.get(stage) {
            Some(durations) => durations.spread(window),
            None => counters.stages[STAGES - 1].spread_over(counters.recent_totals.parts(window)),
        };
        Self {
            versions: (0..).zip(counters.versions).filter(is_seen).collect(),
            errors: counters.errors.clone().into_iter().chain([(0, counters.successes)]).collect(),
            per_second: counters.arrivals.per_second(window, |count| *count),
            in_flight: counters.in_flight,
            spreads: std::array::from_fn(spread),
        }
    }

    fn add(&mut self, other: &Self) {
        for (own, more) in [(&mut self.versions, &other.versions), (&mut self.errors, &other.errors)] {
            more.iter().for_each(|(key, count)| *own.entry(*key).or_default() += count);
        }
        self.per_second += other.per_second;
        self.in_flight += other.in_flight;
        self.spreads.iter_mut().zip(&other.spreads).for_each(|(own, more)| own.add(more));
    }

    fn figures(&self, name: String) -> RequestFigures {
        let [queue, local, remote, response_queue, send, total, recent] = self.spreads.each_ref().map(Spread::timing);
        let [versions, errors] = [&self.versions, &self.errors].map(|counts| counts.clone().into_iter().collect());
        let Self { per_second, in_flight, .. } = *self;
        RequestFigures {
            name,
            versions,
            per_second,
            in_flight,
            errors,
            queue,
            local,
            remote,
            response_queue,
            send,
            total,
            recent,
        }
    }
}

impl RequestCounts {
    pub fn of_this_shard(window: Window) -> Self {
        let kinds = requests().kinds.borrow();
        let counts =
            |(kind, counters): (u8, &Option<Box<_>>)| Some((Kind(kind), Counts::of(counters.as_ref()?, window)));
        Self((0..).zip(kinds.iter()).filter_map(counts).collect())
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(kind, counts)| self.0.entry(*kind).or_default().add(counts));
    }

    /// Produces and both kinds of fetch are always among them, so that a dashboard has its series from the start.
    pub fn figures(mut self) -> Vec<RequestFigures> {
        let [produces, consumers, followers] = [Kind::PRODUCE, Kind::CONSUMER_FETCH, Kind::FOLLOWER_FETCH]
            .map(|kind| (self.0.remove(&kind).unwrap_or_default(), kind.name()));
        let mut fetches = consumers.0.clone();
        fetches.add(&followers.0);
        let others = self.0.into_iter().map(|(kind, counts)| (counts, kind.name()));
        let all = [produces, (fetches, Some("Fetch".into())), consumers, followers].into_iter().chain(others);
        all.filter_map(|(counts, name)| Some(counts.figures(name?))).collect()
    }
}
