//! The meters of a node's clients. A connection looks its own up once, and keeps it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use super::rate::{Bucket, Rate, Windows};
use crate::config::Settings;

/// The most clients that are measured apart. A user's further ones share a meter, so that none goes unmeasured.
const CLIENTS_MAX: usize = 20_000;
/// The room that is kept beyond that, for those meters and for quotas that name no client id.
const USERS_MAX: usize = 20_000;
/// The least time between two searches of a full ledger for idle meters.
const SWEEP_INTERVAL_MS: u64 = 1000;

/// What one client, or all clients of a user, have used.
#[derive(Default)]
pub(super) struct Meter {
    /// Bytes produced, bytes fetched, and hundredths of a second of a shard.
    pub rates: [Rate; 3],
    pub mutations: Bucket,
}

pub struct Ledger {
    pub(super) windows: Windows,
    pub(super) mutation_windows: Windows,

    overflow: Arc<Mutex<Meter>>,
    clients: Mutex<Clients>,
    hasher: RandomState,
}

#[derive(Default)]
struct Clients {
    /// By a keyed hash of the user and the id, which may itself have 32 KiB.
    meters: HashMap<u64, Arc<Mutex<Meter>>>,
    next_sweep_ms: u64,
}

impl Ledger {
    pub fn new(settings: &Settings) -> Self {
        let (overflow, clients, hasher) = Default::default();
        let [windows, mutation_windows] = ["quota", "controller.quota"].map(|prefix| Windows::named(settings, prefix));
        Self { windows, mutation_windows, overflow, clients, hasher }
    }

    /// The meter of a user, of a client id, or of the two together.
    pub(super) fn meter_of(
        &self,
        user: &str,
        is_per_user: bool,
        client_id: Option<&str>,
        now_ms: u64,
    ) -> Arc<Mutex<Meter>> {
        let mut key = self.hasher.hash_one((is_per_user.then_some(user), client_id));
        let Clients { meters, next_sweep_ms } = &mut *self.clients.lock().expect("a panic aborts");
        if meters.len() >= CLIENTS_MAX && now_ms >= *next_sweep_ms {
            *next_sweep_ms = now_ms + SWEEP_INTERVAL_MS;
            meters.retain(|_, meter| Arc::strong_count(meter) > 1 || !self.is_idle(meter, now_ms));
        }
        // Anyone can make up client ids, and must not thereby get to spend the quotas of other users.
        if client_id.is_some() && meters.len() >= CLIENTS_MAX && !meters.contains_key(&key) {
            key = self.hasher.hash_one(user);
        }
        if meters.len() >= CLIENTS_MAX + USERS_MAX && !meters.contains_key(&key) {
            return self.overflow.clone();
        }
        meters.entry(key).or_default().clone()
    }

    fn is_idle(&self, meter: &Mutex<Meter>, now_ms: u64) -> bool {
        let meter = meter.lock().expect("a panic aborts");
        meter.rates.iter().all(|rate| rate.is_idle(now_ms, self.windows))
            && meter.mutations.is_idle(now_ms, self.mutation_windows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_ledger_gives_each_user_one_meter_until_some_are_idle() {
        let ledger = Ledger::new(&Settings::default());
        let meter = |user, client_id: &str, now_ms| ledger.meter_of(user, false, Some(client_id), now_ms);
        for client in 0..CLIENTS_MAX {
            meter("bob", &client.to_string(), 0).lock().unwrap().rates[0].record(1.0, 0, ledger.windows);
        }
        let (held, late) = (meter("bob", "7", 0), meter("bob", "late", 5000));
        assert!(Arc::ptr_eq(&meter("bob", "later", 5000), &late));
        assert!(!Arc::ptr_eq(&meter("alice", "late", 5000), &late));
        assert!(!Arc::ptr_eq(&ledger.meter_of("bob", true, None, 5000), &late));
        assert!(!Arc::ptr_eq(&meter("bob", "late", 20_000), &late));
        assert!(Arc::ptr_eq(&meter("alice", "7", 20_000), &held));
    }

    #[test]
    fn users_beyond_the_limit_share_one_meter() {
        let ledger = Ledger::new(&Settings::default());
        let meter = |user: usize| ledger.meter_of(&user.to_string(), true, None, 0);
        let held: Vec<_> = (0..CLIENTS_MAX + USERS_MAX).map(meter).collect();
        assert!(Arc::ptr_eq(&meter(held.len()), &ledger.overflow));
        assert!(Arc::ptr_eq(&meter(7), &held[7]));
    }
}
