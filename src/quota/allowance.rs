//! The quotas that apply to one client, each with the meter that it is measured on.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::ledger::Meter;
use super::{Ledger, Windows};
use crate::metadata::{Limit, QuotaKey, Quotas};
use crate::security::Principal;

/// In the order of a meter's rates.
const KEYS: [QuotaKey; 4] = [
    QuotaKey::ProducerByteRate,
    QuotaKey::ConsumerByteRate,
    QuotaKey::RequestPercentage,
    QuotaKey::ControllerMutationRate,
];
const PRODUCE: usize = 0;
const FETCH: usize = 1;
const TIME: usize = 2;
const MUTATIONS: usize = 3;

/// Each delay that it gives is in milliseconds, and fits the wire's `throttle_time_ms`.
pub struct Allowance {
    quotas: Quotas,
    principal: Principal,
    client_id: Box<str>,
    limits: [Option<(f64, Arc<Mutex<Meter>>)>; 4],
    windows: Windows,
    mutation_windows: Windows,
}

impl Allowance {
    pub fn new(ledger: &Ledger, quotas: &Quotas, principal: &Principal, client_id: &str, now_ms: u64) -> Self {
        let with_meter = |Limit { value, is_per_user, is_per_client }| {
            (value, ledger.meter_of(principal.name(), is_per_user, is_per_client.then_some(client_id), now_ms))
        };
        Self {
            quotas: quotas.clone(),
            principal: principal.clone(),
            client_id: client_id.into(),
            limits: KEYS.map(|key| quotas.limit(principal.name(), client_id, key).map(with_meter)),
            windows: ledger.windows,
            mutation_windows: ledger.mutation_windows,
        }
    }

    /// Whether it is still what `quotas` give this client.
    pub fn is_current(&self, quotas: &Quotas, principal: &Principal, client_id: &str) -> bool {
        self.quotas.is_same(quotas) && self.principal == *principal && *self.client_id == *client_id
    }

    /// Whether `quotas` have raised or removed any of its limits.
    pub fn is_eased_by(&self, quotas: &Quotas) -> bool {
        let is_eased = |(key, limit): (&QuotaKey, &Option<(f64, _)>)| {
            limit.as_ref().is_some_and(|(old, _)| {
                quotas.limit(self.principal.name(), &self.client_id, *key).is_none_or(|new| new.value > *old)
            })
        };
        !self.quotas.is_same(quotas) && KEYS.iter().zip(&self.limits).any(is_eased)
    }

    pub fn spend_produced(&self, size_bytes: usize, now_ms: u64) -> u64 {
        self.spend(PRODUCE, size_bytes as f64, now_ms)
    }

    /// The most that one fetch can get without a delay.
    pub fn fetch_max_bytes(&self) -> usize {
        let seconds = ((self.windows.span_ms() - self.windows.size_ms) / 1000) as f64;
        self.limits[FETCH].as_ref().map_or(usize::MAX, |(per_second, _)| (per_second * seconds) as usize)
    }

    /// A reply that draws a delay is withheld, and does not count. One that `is_sent_anyway` does.
    pub fn spend_fetched(&self, size_bytes: usize, is_sent_anyway: bool, now_ms: u64) -> u64 {
        let Some((per_second, mut meter)) = self.meter(FETCH) else { return 0 };
        let rate = &mut meter.rates[FETCH];
        rate.record(size_bytes as f64, now_ms, self.windows);
        let delay_ms = rate.delay_ms(per_second, now_ms, self.windows);
        if delay_ms > 0 && !is_sent_anyway {
            rate.record(-(size_bytes as f64), now_ms, self.windows);
        }
        delay_ms
    }

    pub fn limits_time(&self) -> bool {
        self.limits[TIME].is_some()
    }

    /// As on Apache, the delay is at most one window, so that a single slow request does not shut a client out.
    pub fn spend_time(&self, busy: Duration, now_ms: u64) -> u64 {
        self.spend(TIME, busy.as_secs_f64() * 100.0, now_ms).min(self.windows.size_ms).min(i32::MAX as u64)
    }

    /// With `may_refuse`, a client that is still in debt spends nothing, and its delay comes as the error.
    pub fn spend_mutations(&self, partitions: usize, may_refuse: bool, now_ms: u64) -> Result<u64, u64> {
        let Some((per_second, mut meter)) = self.meter(MUTATIONS) else { return Ok(0) };
        let mut spend = |tokens| meter.mutations.spend(tokens, per_second, now_ms, self.mutation_windows);
        match spend(0.0) {
            delay_ms @ 1.. if may_refuse => Err(delay_ms),
            _ => Ok(spend(partitions as f64)),
        }
    }

    fn spend(&self, kind: usize, amount: f64, now_ms: u64) -> u64 {
        let Some((per_second, mut meter)) = self.meter(kind) else { return 0 };
        meter.rates[kind].record(amount, now_ms, self.windows);
        meter.rates[kind].delay_ms(per_second, now_ms, self.windows)
    }

    fn meter(&self, kind: usize) -> Option<(f64, MutexGuard<'_, Meter>)> {
        self.limits[kind].as_ref().map(|(per_second, meter)| (*per_second, meter.lock().expect("a panic aborts")))
    }
}
