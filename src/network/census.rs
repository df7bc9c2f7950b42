//! Counts connections by shard, listener and address, and how fast they come.
//!
//! Any shard may touch it, once per connection's start and end.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, mpsc};

use super::Network;
use super::limits::{Limits, is_protected};
use crate::config::Listener;
use crate::quota::Rate;
use crate::runtime::lanes::ShardId;
use crate::shard::Node;

/// The most addresses whose rates are measured apart. Any further ones share a measure.
const RATED_ADDRESSES_MAX: usize = 20_000;

pub struct Census {
    pub(super) node: &'static Node,
    /// The part of the descriptor limit that is for sockets.
    sockets_max: usize,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    by_shard: Vec<usize>,
    by_listener: HashMap<&'static str, usize>,
    by_address: HashMap<IpAddr, usize>,
    rate: Rate,
    rate_by_listener: HashMap<&'static str, Rate>,
    rate_by_address: HashMap<Option<IpAddr>, Rate>,
    next_sweep_ms: u64,
}

/// One connection's place in the counts.
pub(super) struct Seat {
    census: &'static Census,
    listener: &'static str,
    address: IpAddr,
    pub shard: ShardId,
}

impl Census {
    pub fn new(node: &'static Node, sockets_max: usize) -> &'static Self {
        let by_shard = vec![0; node.config.replication.serving_shards(node.lanes.shards().len())];
        Box::leak(Box::new(Self { node, sockets_max, counts: Mutex::new(Counts { by_shard, ..Counts::default() }) }))
    }

    /// The limit that leaves no room for another connection, if there is one.
    pub(super) fn exhausted_limit(&self, listener: &Listener, limits: &Limits) -> Option<String> {
        let counts = self.counts();
        let (open, own) =
            (counts.by_shard.iter().sum::<usize>(), counts.by_listener.get(&*listener.name).copied().unwrap_or(0));
        if limits.node_max.is_some_and(|limit| open >= limit) {
            return Some(format!("{open} are open, which is max.connections"));
        }
        if limits.listener_max.is_some_and(|limit| own >= limit) {
            return Some(format!("{own} are open on {}, which is that listener's max.connections", listener.name));
        }
        (open >= self.sockets_max).then(|| format!("{open} are open, which is all that `ulimit -n` leaves room for"))
    }

    /// Counts a new connection against `max.connection.creation.rate`, and gives the time that it must wait.
    pub(super) fn pause_ms(&self, listener: &'static Listener, limits: &Limits, now_ms: u64) -> u64 {
        let Counts { rate, rate_by_listener, .. } = &mut *self.counts();
        let rates =
            [(rate, limits.node_rate), (rate_by_listener.entry(&listener.name).or_default(), limits.listener_rate)];
        let spend = |(rate, per_second): (&mut Rate, Option<f64>)| {
            let per_second = per_second?;
            rate.record(1.0, now_ms, limits.windows);
            Some(rate.delay_ms(per_second, now_ms, limits.windows))
        };
        rates.into_iter().filter_map(spend).max().unwrap_or(0).min(limits.windows.size_ms)
    }

    /// Counts a new connection against its address's quota, or gives the time for which it is held before it is closed.
    pub(super) fn check_rate(&self, address: IpAddr, limits: &Limits, now_ms: u64) -> Result<(), u64> {
        let Some(per_second) = limits.rate_of(address) else { return Ok(()) };
        let (Counts { rate_by_address: rates, next_sweep_ms, .. }, windows) = (&mut *self.counts(), limits.windows);
        if now_ms >= *next_sweep_ms {
            *next_sweep_ms = now_ms + windows.size_ms;
            rates.retain(|_, rate| !rate.is_idle(now_ms, windows));
        }
        let key = Some(address).filter(|_| rates.len() < RATED_ADDRESSES_MAX || rates.contains_key(&Some(address)));
        let rate = rates.entry(key).or_default();
        rate.record(1.0, now_ms, windows);
        match rate.delay_ms(per_second, now_ms, windows) {
            0 => Ok(()),
            delay_ms => {
                rate.record(-1.0, now_ms, windows);
                Err(delay_ms.min(windows.size_ms))
            }
        }
    }

    /// Seats a connection on the shard that has fewest, or gives the limit that its address has reached.
    pub(super) fn admit(
        &'static self,
        listener: &'static Listener,
        address: IpAddr,
        limits: &Limits,
    ) -> Result<Seat, usize> {
        let (mut counts, limit) = (self.counts(), limits.max_of(address));
        if counts.by_address.get(&address).copied().unwrap_or(0) >= limit {
            return Err(limit);
        }
        *counts.by_address.entry(address).or_default() += 1;
        *counts.by_listener.entry(&listener.name).or_default() += 1;
        let shards = counts.by_shard.iter_mut().enumerate();
        let (shard, count) = shards.min_by_key(|(_, count)| **count).expect("there is a shard");
        *count += 1;
        Ok(Seat { census: self, listener: &listener.name, address, shard: ShardId(shard as u16) })
    }

    /// Closes the longest idle connections while more than `max.connections` are open. It blocks, so no shard calls it.
    ///
    /// That happens when the limit is lowered, and when brokers connect to a full node on a listener of their own.
    pub fn close_surplus(&self) {
        let (image, lanes) = (self.node.newest_image(), self.node.lanes);
        let config = image.config().unwrap_or(&self.node.config);
        let surplus = {
            let counts = self.counts();
            let closable = counts.by_listener.iter().filter(|(name, _)| !is_protected(name, config));
            let closable: usize = closable.map(|(_, count)| count).sum();
            counts.by_shard.iter().sum::<usize>().saturating_sub(config.max_connections).min(closable)
        };
        if surplus == 0 {
            return;
        }
        let (sender, receiver) = mpsc::channel();
        for (shard, sender) in lanes.shards().zip(std::iter::repeat(sender)) {
            lanes.send(shard, move || drop(sender.send((shard, Network::current().times_last_used()))));
        }
        let times = receiver.into_iter().flat_map(|(shard, times)| times.into_iter().map(move |ms| (ms, shard)));
        let mut times: Vec<_> = times.collect();
        times.sort_unstable_by_key(|(last_ms, _)| *last_ms);
        for shard in lanes.shards() {
            let count = times.iter().take(surplus).filter(|(_, own)| *own == shard).count();
            lanes.send(shard, move || Network::current().close_longest_idle(count));
        }
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().expect("a panic aborts")
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.census.counts();
        counts.by_shard[self.shard.index()] -= 1;
        counts.by_listener.entry(self.listener).and_modify(|count| *count -= 1);
        if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, count - 1);
        }
    }
}
