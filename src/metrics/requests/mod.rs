//! Counts the requests of a shard's connections, and splits their time into stages.
//!
//! A request's stages add up to its total, which runs from its last byte being read until the kernel has its reply.

mod counts;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::ApiKey;

pub use self::counts::RequestCounts;
use super::figures::Phase;
use super::histogram::{Durations, Histogram};
use super::phases::enter;
use super::sampler::Sampler;
use super::window::Recent;
use crate::runtime::monotonic_us;

/// Every one of Apache's API keys is below this. Any other request is counted here, and never shown.
const OTHER: u8 = 126;
const KINDS: usize = 128;
const VERSIONS: usize = 32;
/// Queue, local, remote, response queue, send and total.
const STAGES: usize = 6;

/// An API key, or a follower's fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(u8);

impl Kind {
    pub const PRODUCE: Self = Self(ApiKey::Produce as u8);
    const CONSUMER_FETCH: Self = Self(ApiKey::Fetch as u8);
    pub const FOLLOWER_FETCH: Self = Self(OTHER + 1);

    pub fn new(api_key: i16, is_peer: bool) -> Self {
        match Self(u8::try_from(api_key).unwrap_or(OTHER).min(OTHER)) {
            Self::CONSUMER_FETCH if is_peer => Self::FOLLOWER_FETCH,
            kind => kind,
        }
    }

    fn is_fetch(self) -> bool {
        matches!(self, Self::CONSUMER_FETCH | Self::FOLLOWER_FETCH)
    }

    fn name(self) -> Option<String> {
        match self {
            Self::CONSUMER_FETCH => Some("FetchConsumer".into()),
            Self::FOLLOWER_FETCH => Some("FetchFollower".into()),
            Self(key) => ApiKey::try_from(i16::from(key)).ok().map(|key| format!("{key:?}")),
        }
    }

    #[inline]
    fn count<T>(self, count: impl FnOnce(&mut Counters) -> T) -> T {
        count(requests().kinds.borrow_mut()[usize::from(self.0)].get_or_insert_default())
    }
}

#[derive(Default)]
struct Counters {
    sampler: Sampler,
    in_flight: usize,
    arrivals: Recent<u64>,
    successes: u64,
    versions: [u64; VERSIONS],
    errors: BTreeMap<i16, u64>,
    stages: [Durations; STAGES],
    recent_totals: Recent<Histogram>,
}

struct Requests {
    kinds: RefCell<[Option<Box<Counters>>; KINDS]>,
    unsent: Cell<usize>,
    parked: Cell<usize>,
    /// How long the fetch that is being polled was parked.
    parked_us: Cell<u64>,
}

fn requests() -> &'static Requests {
    thread_local! {
        static REQUESTS: &'static Requests = Box::leak(Box::new(Requests {
            kinds: RefCell::new([const { None }; KINDS]),
            unsent: Cell::new(0),
            parked: Cell::new(0),
            parked_us: Cell::new(0),
        }));
    }
    REQUESTS.with(|requests| *requests)
}

/// What the owners of its partitions note of a produce that is being timed. Of several, the slowest counts.
#[derive(Default)]
pub struct Trace {
    lane_us: AtomicU64,
    written_at_us: AtomicU64,
    answered_at_us: AtomicU64,
}

impl Trace {
    pub fn arrive(&self, sent_at_us: u64) {
        self.lane_us.fetch_max(monotonic_us().saturating_sub(sent_at_us), Relaxed);
    }

    /// From now on a batch waits only for other replicas.
    pub fn await_replicas(&self) {
        self.written_at_us.fetch_max(monotonic_us(), Relaxed);
    }

    pub fn answer(&self) {
        self.answered_at_us.fetch_max(monotonic_us(), Relaxed);
    }
}

struct Times {
    kind: Kind,
    weight: u32,
    read_at_us: u64,
    begun_at_us: u64,
    encoded_at_us: u64,
    remote_us: u64,
    trace: Option<Arc<Trace>>,
}

impl Times {
    fn stages(&self, sent_at_us: u64) -> [u64; STAGES] {
        let (mut lane_us, mut remote_us, mut turn_us) = (0, self.remote_us, 0);
        if let Some(trace) = &self.trace {
            let noted = |time: &AtomicU64| Some(time.load(Relaxed)).filter(|at_us| *at_us > 0);
            let answered_at_us = noted(&trace.answered_at_us).unwrap_or(self.encoded_at_us);
            lane_us = trace.lane_us.load(Relaxed);
            remote_us = noted(&trace.written_at_us).map_or(0, |at_us| answered_at_us.saturating_sub(at_us));
            turn_us = self.encoded_at_us.saturating_sub(answered_at_us);
        }
        let local_us = (self.encoded_at_us - self.begun_at_us).saturating_sub(lane_us + remote_us + turn_us);
        let (queue_us, send_us) = (self.begun_at_us - self.read_at_us + lane_us, sent_at_us - self.encoded_at_us);
        [queue_us, local_us, remote_us, turn_us, send_us, sent_at_us - self.read_at_us]
    }
}

/// One request, from the start of its handling until it has a reply.
pub struct Meter {
    kind: Kind,
    times: Option<Box<Times>>,
}

impl Meter {
    #[inline]
    pub fn begin(kind: Kind, version: i16, read_at_us: u64) -> Self {
        let weight = kind.count(|counters| {
            counters.in_flight += 1;
            *counters.arrivals.present() += 1;
            counters.versions[usize::from(version.cast_unsigned()).min(VERSIONS - 1)] += 1;
            counters.sampler.pick()
        });
        let time = |weight| {
            let (begun_at_us, trace) = (monotonic_us(), (kind == Kind::PRODUCE).then(Arc::default));
            Box::new(Times { kind, weight, read_at_us, begun_at_us, encoded_at_us: 0, remote_us: 0, trace })
        };
        Self { kind, times: weight.map(time) }
    }

    pub fn trace(&self) -> Option<Arc<Trace>> {
        self.times.as_ref()?.trace.clone()
    }

    /// Runs the handler of any request but a produce. A fetch's remote time is that in which it is [`parked`].
    /// Another's is all in which it waits.
    pub async fn handle<T>(&mut self, handler: impl Future<Output = T>) -> T {
        let (mut handler, mut waits_since_us) = (pin!(handler), None);
        let is_fetch = self.kind.is_fetch();
        poll_fn(|context| {
            let _stay = enter(if is_fetch { Phase::Fetch } else { Phase::Handle });
            let waited_us = waits_since_us.map_or(0, |since_us| monotonic_us() - since_us);
            let polled = handler.as_mut().poll(context);
            let parked_us = requests().parked_us.take();
            if let Some(times) = &mut self.times {
                times.remote_us += waited_us + parked_us;
                waits_since_us = (!is_fetch && polled.is_pending()).then(monotonic_us);
            }
            polled
        })
        .await
    }
}

impl Drop for Meter {
    #[inline]
    fn drop(&mut self) {
        self.kind.count(|counters| counters.in_flight -= 1);
    }
}

/// Counts a fetch as being in the purgatory while it waits for `wait`.
pub async fn parked<T>(wait: impl Future<Output = T>) -> T {
    struct Seat;
    impl Drop for Seat {
        fn drop(&mut self) {
            requests().parked.update(|count| count - 1);
        }
    }
    requests().parked.update(|count| count + 1);
    let (_seat, since_us) = (Seat, monotonic_us());
    let outcome = wait.await;
    requests().parked_us.update(|parked_us| parked_us + (monotonic_us() - since_us));
    outcome
}

/// How many of this shard's replies are unsent, and how many of its fetches are parked.
pub fn waiting() -> (usize, usize) {
    (requests().unsent.get(), requests().parked.get())
}

/// A connection's replies that are not yet with the kernel. It reads nothing while it has some, which bounds them.
#[derive(Default)]
pub struct Unsent {
    count: usize,
    timed: Vec<Times>,
}

impl Unsent {
    #[inline]
    pub fn push(&mut self, mut meter: Meter) {
        self.count += 1;
        requests().unsent.update(|count| count + 1);
        if let Some(times) = meter.times.take() {
            self.timed.push(Times { encoded_at_us: monotonic_us(), ..*times });
        }
    }

    /// They have all been sent.
    #[inline]
    pub fn clear(&mut self) {
        if self.count > 0 {
            requests().unsent.update(|count| count - std::mem::take(&mut self.count));
            if !self.timed.is_empty() {
                self.record();
            }
        }
    }

    fn record(&mut self) {
        let sent_at_us = monotonic_us();
        for times in self.timed.drain(..) {
            let spent_us = times.stages(sent_at_us);
            times.kind.count(|counters| {
                counters.stages.iter_mut().zip(spent_us).for_each(|(stage, us)| stage.record(us, times.weight));
                counters.recent_totals.present().record(spent_us[STAGES - 1], times.weight);
            });
        }
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        requests().unsent.update(|count| count - self.count);
    }
}

/// Counts the error codes of one reply, which `visit` gives to its argument.
#[inline]
pub fn count_errors(kind: Kind, visit: impl FnOnce(&mut dyn FnMut(i16))) {
    kind.count(|counters| {
        visit(&mut |code| match code {
            0 => counters.successes += 1,
            _ => *counters.errors.entry(code).or_default() += 1,
        });
    });
}

pub(super) fn end_second() {
    requests().kinds.borrow().iter().flatten().for_each(|counters| counters.sampler.end_second());
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;
    use crate::metrics::{Window, figures::RequestFigures};

    fn figures(name: &str) -> RequestFigures {
        let all = RequestCounts::of_this_shard(Window::now()).figures();
        all.into_iter().find(|request| request.name == name).unwrap()
    }

    #[test]
    fn the_stages_of_a_replicated_produce_add_up_to_its_total() {
        let trace = Trace { lane_us: 5.into(), written_at_us: 150.into(), answered_at_us: 400.into() };
        let (kind, trace) = (Kind::PRODUCE, Some(Arc::new(trace)));
        let times =
            Times { kind, weight: 1, read_at_us: 100, begun_at_us: 110, encoded_at_us: 420, remote_us: 0, trace };
        assert_eq!(times.stages(450), [15, 35, 250, 20, 30, 350]);
    }

    #[test]
    fn a_request_is_in_flight_until_its_reply_and_timed_once_that_is_sent() {
        let mut unsent = Unsent::default();
        let meter = Meter::begin(Kind::new(ApiKey::Metadata as i16, false), 12, monotonic_us());
        assert_eq!((figures("Metadata").in_flight, figures("Metadata").versions), (1, vec![(12, 1)]));
        unsent.push(meter);
        assert_eq!((figures("Metadata").in_flight, figures("Metadata").total.count, waiting().0), (0, 0, 1));
        unsent.clear();
        assert_eq!((figures("Metadata").total.count, waiting().0), (1, 0));
    }

    #[test]
    fn a_connection_that_closes_leaves_nothing_in_the_queues() {
        let mut unsent = Unsent::default();
        unsent.push(Meter::begin(Kind::PRODUCE, 9, 0));
        let mut fetch = Box::pin(parked(std::future::pending::<()>()));
        block_on(futures_lite::future::poll_once(&mut fetch));
        assert_eq!(waiting(), (1, 1));
        drop((unsent, fetch));
        assert_eq!(waiting(), (0, 0));
    }

    #[test]
    fn any_key_and_version_can_be_counted_and_fetches_count_twice() {
        for (key, version, is_peer) in [(-1, -1, false), (127, i16::MAX, false), (1, 17, true), (1, 12, false)] {
            drop(Meter::begin(Kind::new(key, is_peer), version, 0));
        }
        assert_eq!(["Fetch", "FetchConsumer", "FetchFollower"].map(|name| figures(name).count()), [2, 1, 1]);
    }
}
