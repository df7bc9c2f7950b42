//! Charges a shard's time to the client that it works for, if that client has a `request_percentage`.
//!
//! For any other client no clock is read.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use crate::quota::Allowance;
use crate::runtime;

/// Who pays for what the shard is doing now, and since when. It never lasts beyond one poll of a task.
#[derive(Default)]
pub struct Billing(RefCell<Option<(Arc<Allowance>, Instant)>>);

impl Billing {
    /// Charges the time so far, and has `payer` pay from now on. Gives the delay that the last payer has earned.
    pub fn pass_to(&self, payer: Option<&Arc<Allowance>>) -> u64 {
        let next = payer.filter(|payer| payer.limits_time()).map(|payer| (payer.clone(), Instant::now()));
        let charge =
            |(last, since): (Arc<Allowance>, Instant)| last.spend_time(since.elapsed(), runtime::now().monotonic_ms);
        self.0.replace(next).map_or(0, charge)
    }

    pub(super) fn payer(&self) -> Option<Arc<Allowance>> {
        self.0.borrow().as_ref().map(|(payer, _)| payer.clone())
    }
}
