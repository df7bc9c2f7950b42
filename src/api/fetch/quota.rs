//! Holds a consumer to its quotas. As on Apache, a fetch that is over one gets a delay in place of its records.

use kafka_protocol::ResponseError;

use super::Limits;
use crate::api::Context;
use crate::runtime;
use crate::shard::Fetched;

/// What a reply counts as beside its records, and again for each partition that has some.
const FIELDS_BYTES: usize = 40;

/// Asks for no more than the quota could ever let through.
pub fn narrow(context: &Context, limits: Limits) -> Limits {
    let Some(allowance) = &context.allowance else { return limits };
    let max_bytes = limits.max_bytes.min(allowance.fetch_max_bytes().saturating_sub(2 * FIELDS_BYTES).max(1));
    Limits { max_bytes, min_bytes: limits.min_bytes.min(max_bytes), ..limits }
}

/// Counts a reply, and says whether it may be sent.
pub fn admit(context: &Context, fetched: &[Result<Fetched, ResponseError>], was_withheld: &mut bool) -> bool {
    let Some(allowance) = &context.allowance else { return true };
    context.charge_time();
    if context.delay_ms.get() > 0 {
        return false;
    }
    let sizes = fetched.iter().flatten().map(|fetched| fetched.records.size_bytes()).filter(|size| *size > 0);
    let size_bytes = FIELDS_BYTES + sizes.map(|size| size + FIELDS_BYTES).sum::<usize>();
    // One batch may be more than the quota ever lets through. The client gets it once it has waited, and then pays.
    let is_sent_anyway = *was_withheld && size_bytes > allowance.fetch_max_bytes();
    let delay_ms = allowance.spend_fetched(size_bytes, is_sent_anyway, runtime::now().monotonic_ms);
    context.delay_by(delay_ms);
    *was_withheld = delay_ms > 0 && !is_sent_anyway;
    !*was_withheld
}
