//! Named sets of settings, which every other source overrides.

/// A starting point for one kind of use.
pub(super) struct Profile {
    pub name: &'static str,
    pub purpose: &'static str,
    pub settings: &'static [(&'static str, &'static str)],
}

pub(super) const PROFILES: &[Profile] = &[
    Profile {
        name: "high-throughput",
        purpose: "Large batches and deep queues, for bulk loads.",
        settings: &[
            ("queued.max.requests", "2000"),
            ("message.max.bytes", "8388608"),
            ("log.index.interval.bytes", "65536"),
        ],
    },
    Profile {
        name: "low-latency",
        purpose: "Short queues and small fetch responses, so that little waits behind other work.",
        settings: &[("queued.max.requests", "64"), ("fetch.max.bytes", "4194304")],
    },
    Profile {
        name: "high-durability",
        purpose: "Every produce is synced before it is acknowledged, so that a power cut loses nothing.",
        settings: &[("log.flush.interval.messages", "1")],
    },
    Profile {
        name: "small",
        purpose: "One shard, little memory and a day of data, for a laptop or a test.",
        settings: &[
            ("ringway.shards", "1"),
            ("ringway.memory.bytes", "268435456"),
            ("log.segment.bytes", "67108864"),
            ("log.retention.hours", "24"),
        ],
    },
];
