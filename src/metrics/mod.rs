//! What a node counts, the figures that it makes of that, and their text for Prometheus.
//!
//! - Each shard counts in plain memory of its own. Other shards learn of it only by asking.
//! - Counts are exact. Reading the clock costs far more, so a busy shard times only a sample.

pub mod exposition;
pub mod figures;
mod histogram;
mod load;
pub mod logins;
mod phases;
mod requests;
mod sampler;
mod text;
mod topics;
mod window;

pub use figures::{NodeFigures, Phase};
pub use histogram::Spread;
pub use load::{keep_time, shard_load};
pub use phases::{during, enter, in_phase};
pub use requests::{Kind, Meter, RequestCounts, Trace, Unsent, count_errors, parked, waiting};
pub use topics::{PartitionMeter, TopicCounts, count_flush, count_topic, work_of};
pub use window::{Recent, Window};

/// What the targets in `fuzz/` call.
#[cfg(any(fuzzing, test))]
pub mod fuzzing {
    pub fn labelled_gauge(label: &str) -> String {
        let mut text = super::text::Text::default();
        text.gauge("name", "Help.").sample(&[("label", &label)], 1);
        text.0
    }
}
