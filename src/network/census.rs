//! Counts connections by shard and by address. Any shard may touch it, once per connection's start and end.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Mutex;

use crate::config::BrokerConfig;
use crate::runtime::lanes::ShardId;

pub struct Census {
    connections_max: usize,
    /// The part of the descriptor limit that is for sockets.
    sockets_max: usize,
    per_address_max: usize,
    overrides: HashMap<IpAddr, usize>,
    counts: Mutex<Counts>,
}

struct Counts {
    by_shard: Vec<usize>,
    by_address: HashMap<IpAddr, usize>,
}

/// One connection's place in the counts.
pub(super) struct Seat {
    census: &'static Census,
    address: IpAddr,
    pub shard: ShardId,
}

impl Census {
    /// Resolves the names in `max.connections.per.ip.overrides`, so it may block.
    pub fn new(config: &BrokerConfig, shards: usize, sockets_max: usize) -> &'static Self {
        let mut overrides = HashMap::new();
        for (host, limit) in &config.max_connections_per_ip_overrides {
            match (host.as_str(), 0).to_socket_addrs() {
                Ok(addresses) => overrides.extend(addresses.map(|address| (address.ip(), *limit))),
                Err(error) => tracing::warn!("max.connections.per.ip.overrides: {host} is ignored: {error}"),
            }
        }
        Box::leak(Box::new(Self {
            connections_max: config.max_connections,
            sockets_max,
            per_address_max: config.max_connections_per_ip,
            overrides,
            counts: Mutex::new(Counts {
                by_shard: vec![0; config.replication.serving_shards(shards)],
                by_address: HashMap::new(),
            }),
        }))
    }

    /// The limit that leaves no room for another connection, if there is one.
    pub(super) fn exhausted_limit(&self) -> Option<String> {
        let open: usize = self.counts.lock().expect("a panic aborts").by_shard.iter().sum();
        if open >= self.connections_max {
            return Some(format!("{open} are open, which is max.connections"));
        }
        (open >= self.sockets_max).then(|| format!("{open} are open, which is all that `ulimit -n` leaves room for"))
    }

    /// Seats a connection on the shard that has fewest, or gives the limit that its address has reached.
    pub(super) fn admit(&'static self, address: IpAddr) -> Result<Seat, usize> {
        let mut counts = self.counts.lock().expect("a panic aborts");
        let limit = self.overrides.get(&address).copied().unwrap_or(self.per_address_max);
        if counts.by_address.get(&address).copied().unwrap_or(0) >= limit {
            return Err(limit);
        }
        *counts.by_address.entry(address).or_default() += 1;
        let shards = counts.by_shard.iter_mut().enumerate();
        let (shard, count) = shards.min_by_key(|(_, count)| **count).expect("there is a shard");
        *count += 1;
        Ok(Seat { census: self, address, shard: ShardId(shard as u16) })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut counts = self.census.counts.lock().expect("a panic aborts");
        counts.by_shard[self.shard.index()] -= 1;
        if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, count - 1);
        }
    }
}
