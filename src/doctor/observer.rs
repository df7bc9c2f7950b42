//! What one shard has lately seen its clients do. Only that shard touches it.
//!
//! Every table has a bound, and every name is cut and copied. What does not fit is not observed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use super::clients::{Asks, Batches, Client, Clients, Link, Missing, Seeker, Sender, Sum};
use super::denial::{Denial, Denied};
use super::recent::Recent;
use crate::config::BrokerConfig;
use crate::group::{Eviction, Lapse, excerpt};
use crate::metadata::Image;
use crate::types::Now;

/// Traffic is remembered for between one and two of these, as the node's own rates are.
const TRAFFIC_PERIOD_MS: u64 = 5000;
/// And requests for metadata, which clients repeat about once a second.
const ASKS_PERIOD_MS: u64 = 30_000;
/// And refusals, after which most clients give up.
const DENIALS_PERIOD_MS: u64 = 5 * 60_000;
const EVICTION_MEMORY_MS: i64 = 15 * 60_000;
/// A consumer that closes hangs up within this long of leaving its group. One that is not polled stays connected.
const CLOSING_MAX_MS: i64 = 2000;
/// For each period, in each table of one shard.
const KEYS_MAX: usize = 128;
const ADDRESSES_MAX: usize = 4096;
const EVICTIONS_MAX: usize = 64;
/// For each table of a chart.
const CHARTED_MAX: usize = 32;

/// A batch is small if it is under both.
const SMALL_BATCH_BYTES: u64 = 2048;
const SMALL_BATCH_RECORDS: u64 = 16;
/// A connection that sends fewer in a spell is not worth a place in the table.
const SMALL_BATCHES_MIN: u64 = 10;
/// Moving this many bytes counts as much work as a request or a batch does.
const BYTES_PER_WORK: u64 = 16 << 10;
/// Under this round trip, the smallest buffer that anyone sets is not worth a finding.
const DISTANT_RTT_US: u64 = 1000;
const LINK_MIN_BYTES: u64 = 32 << 10;

/// About a second of one connection.
pub struct Spell<'a> {
    pub client: &'a Client,
    pub port: u16,
    pub requests: u64,
    pub batches: Batches,
    /// Whether it has shown that its host can reach the advertised address.
    pub has_arrived: bool,
    pub link: Option<Link>,
}

/// A member of a group, by the ids of both.
type Membership = (String, String);

/// A member that has left its group, and not joined it again on that connection.
struct Leaver {
    connection: SocketAddr,
    membership: Membership,
    /// By the wall clock.
    hung_up_ms: Option<i64>,
}

impl Leaver {
    fn is_on(&self, connection: SocketAddr) -> bool {
        self.connection == connection && self.hung_up_ms.is_none()
    }
}

pub struct Observer {
    work: Recent<(), u64>,
    senders: Recent<Client, Sender>,
    links: Recent<(Client, u16), Link>,
    missing: Recent<(String, Client), Asks>,
    seekers: Recent<(&'static str, Client), Asks>,
    denials: Recent<Denial, Asks>,
    arrived: Recent<IpAddr, ()>,
    /// Has its one entry if an address did not fit in `arrived`.
    overflowed: Recent<(), ()>,
    evictions: VecDeque<Eviction>,
    /// Members that left without saying why. They are kept apart, since every closing consumer may be one.
    departures: VecDeque<Eviction>,
    leavers: VecDeque<Leaver>,
    /// The members whose connection joined again after they left.
    returns: VecDeque<Membership>,
}

impl Default for Observer {
    fn default() -> Self {
        Self {
            work: Recent::new(TRAFFIC_PERIOD_MS, 1),
            senders: Recent::new(TRAFFIC_PERIOD_MS, KEYS_MAX),
            links: Recent::new(TRAFFIC_PERIOD_MS, KEYS_MAX),
            missing: Recent::new(ASKS_PERIOD_MS, KEYS_MAX),
            seekers: Recent::new(ASKS_PERIOD_MS, KEYS_MAX),
            denials: Recent::new(DENIALS_PERIOD_MS, KEYS_MAX),
            arrived: Recent::new(ASKS_PERIOD_MS, ADDRESSES_MAX),
            overflowed: Recent::new(ASKS_PERIOD_MS, 1),
            evictions: VecDeque::new(),
            departures: VecDeque::new(),
            leavers: VecDeque::new(),
            returns: VecDeque::new(),
        }
    }
}

impl Observer {
    pub fn on_spell(&mut self, now_ms: u64, spell: &Spell<'_>) {
        let Spell { client, batches, link, .. } = *spell;
        let moved_bytes = link.map_or(0, |link| link.tcp.moved_bytes());
        let work = spell.requests + batches.count + moved_bytes / BYTES_PER_WORK;
        self.work.entry(now_ms, ()).into_iter().for_each(|total| *total += work);
        if spell.has_arrived && self.arrived.entry(now_ms, client.address).is_none() {
            self.overflowed.entry(now_ms, ());
        }
        let is_small = batches.size_bytes < batches.count * SMALL_BATCH_BYTES
            && batches.records < batches.count * SMALL_BATCH_RECORDS;
        if is_small
            && batches.count >= SMALL_BATCHES_MIN
            && let Some(sender) = self.senders.entry(now_ms, client.clone())
        {
            sender.add(&Sender { batches, work });
        }
        if let Some(link) = link
            && moved_bytes >= LINK_MIN_BYTES
            && (link.follower.is_some() || link.tcp.rtt_us >= DISTANT_RTT_US)
            && let Some(known) = self.links.entry(now_ms, (client.clone(), spell.port))
        {
            known.add(&link);
        }
    }

    pub fn on_missing_topic(&mut self, now: Now, client: &Client, topic: &str) {
        if let Some(asks) = self.missing.entry(now.monotonic_ms, (excerpt(topic), client.clone())) {
            asks.add(&Asks::once(now));
        }
    }

    /// A client was told the leaders of topics that it named.
    pub fn on_directions(&mut self, now: Now, client: Client, listener: &'static str) {
        if let Some(asks) = self.seekers.entry(now.monotonic_ms, (listener, client)) {
            asks.add(&Asks::once(now));
        }
    }

    pub fn on_denial(&mut self, now: Now, denial: Denial) {
        if let Some(asks) = self.denials.entry(now.monotonic_ms, denial) {
            asks.add(&Asks::once(now));
        }
    }

    pub fn on_eviction(&mut self, eviction: Eviction) {
        push(if eviction.lapse == Lapse::Unexplained { &mut self.departures } else { &mut self.evictions }, eviction);
    }

    pub fn on_leave(&mut self, connection: SocketAddr, group: &str, member: &str) {
        let membership = (excerpt(group), excerpt(member));
        push(&mut self.leavers, Leaver { connection, membership, hung_up_ms: None });
    }

    pub fn on_join(&mut self, connection: SocketAddr, group: &str) {
        let place = self.leavers.iter().position(|it| it.is_on(connection) && it.membership.0 == excerpt(group));
        if let Some(leaver) = place.and_then(|place| self.leavers.remove(place)) {
            push(&mut self.returns, leaver.membership);
        }
    }

    pub fn on_hang_up(&mut self, connection: SocketAddr, wall_ms: i64) {
        self.leavers.iter_mut().filter(|it| it.is_on(connection)).for_each(|it| it.hung_up_ms = Some(wall_ms));
    }

    pub fn observations(&mut self, now: Now) -> Observations {
        let now_ms = now.monotonic_ms;
        let is_recent = |eviction: &&Eviction| now.wall_ms - eviction.wall_ms < EVICTION_MEMORY_MS;
        let left = self.leavers.iter().map(|it| (it.membership.clone(), it.hung_up_ms.unwrap_or(now.wall_ms)));
        let returned = self.returns.iter().map(|membership| (membership.clone(), i64::MAX));
        Observations {
            span_ms: self.work.span_ms(now_ms),
            work: self.work.entries(now_ms).map(|(_, work)| work).sum(),
            senders: summed(self.senders.entries(now_ms)),
            links: summed(self.links.entries(now_ms)),
            missing: summed(self.missing.entries(now_ms)),
            seekers: summed(self.seekers.entries(now_ms)),
            denials: summed(self.denials.entries(now_ms)),
            arrived: self.arrived.entries(now_ms).map(|(address, ())| *address).collect(),
            has_overflowed: self.overflowed.entries(now_ms).next().is_some(),
            evictions: self.evictions.iter().chain(&self.departures).filter(is_recent).cloned().collect(),
            connected_until_ms: left.chain(returned).collect(),
        }
    }
}

fn push<T>(ring: &mut VecDeque<T>, item: T) {
    if ring.len() == EVICTIONS_MAX {
        ring.pop_front();
    }
    ring.push_back(item);
}

/// A copy of what some shards have seen.
#[derive(Default)]
pub struct Observations {
    span_ms: u64,
    work: u64,
    senders: BTreeMap<Client, Sender>,
    links: BTreeMap<(Client, u16), Link>,
    missing: BTreeMap<(String, Client), Asks>,
    seekers: BTreeMap<(&'static str, Client), Asks>,
    denials: BTreeMap<Denial, Asks>,
    arrived: BTreeSet<IpAddr>,
    has_overflowed: bool,
    pub evictions: Vec<Eviction>,
    /// Until when each member that left is known to have kept its connection. That is for ever if it came back.
    connected_until_ms: BTreeMap<Membership, i64>,
}

impl Observations {
    pub fn merge(&mut self, other: Self) {
        self.span_ms = self.span_ms.max(other.span_ms);
        self.work += other.work;
        sum_into(&mut self.senders, &other.senders);
        sum_into(&mut self.links, &other.links);
        sum_into(&mut self.missing, &other.missing);
        sum_into(&mut self.seekers, &other.seekers);
        sum_into(&mut self.denials, &other.denials);
        self.has_overflowed |= other.has_overflowed || self.arrived.len() > ADDRESSES_MAX;
        if !self.has_overflowed {
            self.arrived.extend(other.arrived);
        }
        self.evictions.extend(other.evictions);
        self.connected_until_ms.extend(other.connected_until_ms);
    }

    /// Takes out the most frequent denials that the ACLs of `image` have not ended.
    pub fn take_denied(&mut self, image: &Image, config: &BrokerConfig) -> Vec<Denied> {
        let mut denials = Vec::from_iter(std::mem::take(&mut self.denials));
        denials.sort_by_key(|(_, asks)| Reverse(asks.count));
        denials.into_iter().filter_map(|(denial, asks)| denial.review(asks, image, config)).take(CHARTED_MAX).collect()
    }

    /// Keeps the most telling of each kind. `exists` says whether there is such a topic by now.
    pub fn into_clients(self, exists: impl Fn(&str) -> bool) -> Clients {
        let missing = self.missing.into_iter().filter(|((topic, _), _)| !exists(topic));
        let missing = missing.map(|((topic, client), asks)| Missing { topic, client, asks, similar: None });
        let seekers = self.seekers.into_iter().filter(|((_, client), _)| !self.arrived.contains(&client.address));
        let seekers = seekers.map(|((listener, client), asks)| Seeker { listener: listener.into(), client, asks });
        let evictions = self.evictions.into_iter().filter(|eviction| {
            let until_ms = self.connected_until_ms.get(&(eviction.group.clone(), eviction.member.clone()));
            eviction.lapse != Lapse::Unexplained || until_ms.is_some_and(|ms| *ms >= eviction.wall_ms + CLOSING_MAX_MS)
        });
        let links = self.links.into_iter().map(|((client, _), link)| (client, link));
        Clients {
            span_ms: self.span_ms,
            work: self.work,
            senders: most(self.senders, |(_, sender)| sender.work),
            links: most(links, |(_, link)| link.tcp.moved_bytes()),
            missing: most(missing, |missing| missing.asks.count),
            seekers: most(seekers, |seeker| seeker.asks.count),
            denied: Vec::new(),
            evictions: most(evictions, |eviction| eviction.wall_ms),
            arrived: (!self.has_overflowed).then_some(self.arrived),
        }
    }
}

fn most<T, K: Ord>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|item| Reverse(key(item)));
    items.truncate(CHARTED_MAX);
    items
}

fn summed<'a, K: Ord + Clone + 'a, V: Sum + 'a>(entries: impl Iterator<Item = (&'a K, &'a V)>) -> BTreeMap<K, V> {
    let mut sums = BTreeMap::new();
    sum_into(&mut sums, entries);
    sums
}

fn sum_into<'a, K: Ord + Clone + 'a, V: Sum + 'a>(
    sums: &mut BTreeMap<K, V>,
    entries: impl IntoIterator<Item = (&'a K, &'a V)>,
) {
    entries.into_iter().for_each(|(key, value)| sums.entry(key.clone()).or_default().add(value));
}
