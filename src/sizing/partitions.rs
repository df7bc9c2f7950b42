//! How many partitions a topic needs: enough for its producers, and enough for its consumers.

use std::fmt;

use super::units::Rate;

/// Displays as the answer, the working and the warnings.
pub struct Partitions {
    pub target: Rate,
    /// What one partition takes from a producer.
    pub producer: Rate,
    /// What one consumer gets through. A partition has only one in each group.
    pub consumer: Rate,
}

impl fmt::Display for Partitions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { target, producer, consumer } = *self;
        let (for_producers, for_consumers) = (target.streams_of(producer), target.streams_of(consumer));
        let count = for_producers.max(for_consumers);
        writeln!(f, "{count} partition{}\n", if count == 1 { "" } else { "s" })?;
        writeln!(f, "  producers   ceil(T / Tp) = ceil({target} / {producer}) = {for_producers}")?;
        writeln!(f, "  consumers   ceil(T / Tc) = ceil({target} / {consumer}) = {for_consumers}")?;
        writeln!(f, "  partitions  max({for_producers}, {for_consumers}) = {count}\n")?;
        writeln!(f, "warning: a topic's partitions cannot shrink, and adding some moves keys to other partitions,")?;
        writeln!(f, "  which breaks their order. For a keyed topic, set --target to the peak that it will grow to.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slower_side_decides_and_a_remainder_needs_a_whole_partition() {
        for (rates, answer, working) in [
            (["1000MB/s", "50MB/s", "25MB/s"], "40 partitions\n", "max(20, 40) = 40"),
            (["100MB/s", "30MB/s", "1Gbps"], "4 partitions\n", "max(4, 1) = 4"),
            (["1MB/s", "50MB/s", "25MB/s"], "1 partition\n", "max(1, 1) = 1"),
        ] {
            let [target, producer, consumer] = rates.map(|rate| rate.parse().unwrap());
            let text = Partitions { target, producer, consumer }.to_string();
            assert!(text.starts_with(answer) && text.contains(working), "{text}");
        }
    }
}
