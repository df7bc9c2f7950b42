//! Decides, by Apache's rules, whether a log is due, how far it may be cleaned and which segments merge.

use std::ops::Range;

use crate::config::TopicConfig;
use crate::log::index::TIME_ENTRY_BYTES;
use crate::log::recovery::SegmentSummary;
use crate::record::HEADER_BYTES;
use crate::types::Offset;

/// Rewritten batches can grow, and a segment's positions must still fit 31 bits.
const MERGED_MAX_BYTES: u64 = 1 << 30;

/// A segment that is closed, synced and below the cleanable end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    pub segment: SegmentSummary,
    /// The base offset of the next segment.
    pub end_offset: Offset,
}

/// The share of a log's cleanable bytes that no pass has covered.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Dirtiness(pub f64);

/// What one pass may work on.
#[derive(Clone, Debug)]
pub struct Plan {
    /// From the log's first segment on. The last one has dirty offsets.
    pub inputs: Vec<Input>,
    pub dirty: Range<Offset>,
    pub dirtiness: Dirtiness,
    /// Whether the dirty ratio or `max.compaction.lag.ms` calls for the pass.
    pub is_due: bool,
    /// Whether every marker stays, even if nothing is left of its transaction here.
    pub keeps_markers: bool,
}

impl Plan {
    /// Gives `None` if nothing that is dirty may be cleaned yet.
    pub fn new(mut inputs: Vec<Input>, cleaned_offset: Offset, config: &TopicConfig, now_wall_ms: i64) -> Option<Self> {
        let clean = inputs.partition_point(|input| input.end_offset <= cleaned_offset);
        let is_overdue = |input: &Input| {
            let first_ms = input.segment.first_timestamp;
            first_ms > 0 && config.max_compaction_lag_ms.is_some_and(|lag_ms| now_wall_ms - first_ms > lag_ms)
        };
        let is_overdue = inputs[clean..].iter().any(is_overdue);
        let is_old_enough = |Input { segment, .. }: &&Input| {
            let newest_ms = if segment.max_timestamp >= 0 { segment.max_timestamp } else { segment.modified_ms };
            config.min_compaction_lag_ms == 0 || now_wall_ms.saturating_sub(newest_ms) >= config.min_compaction_lag_ms
        };
        inputs.truncate(clean + inputs[clean..].iter().take_while(is_old_enough).count());

        let dirty = cleaned_offset.max(inputs.get(clean)?.segment.base_offset)..inputs.last()?.end_offset;
        let ratio = size_bytes(&inputs[clean..]) as f64 / size_bytes(&inputs).max(1) as f64;
        let is_due = is_overdue || ratio > config.min_cleanable_dirty_ratio;
        Some(Self { inputs, dirty, dirtiness: Dirtiness(ratio), is_due, keeps_markers: false })
    }

    /// The runs of inputs that each become one segment, up to the input that holds the last offset below `end_offset`.
    pub fn groups(&self, end_offset: Offset, config: &TopicConfig) -> Vec<Range<usize>> {
        let entry_spacing_bytes = config.index_interval_bytes.max(HEADER_BYTES as u64);
        let indexable_bytes =
            (config.segment_index_bytes / TIME_ENTRY_BYTES as u64).saturating_mul(entry_spacing_bytes);
        let limit_bytes = config.segment_bytes.min(indexable_bytes).min(MERGED_MAX_BYTES);

        let mut groups: Vec<Range<usize>> = Vec::new();
        let mut group_bytes = 0;
        for (place, input) in self.inputs.iter().take_while(|input| input.segment.base_offset < end_offset).enumerate()
        {
            group_bytes += input.segment.size_bytes;
            let fits = |first: &Input| {
                group_bytes <= limit_bytes && input.end_offset - first.segment.base_offset <= i64::from(i32::MAX)
            };
            match groups.last_mut().filter(|group| fits(&self.inputs[group.start])) {
                Some(group) => group.end = place + 1,
                None => {
                    groups.push(place..place + 1);
                    group_bytes = input.segment.size_bytes;
                }
            }
        }
        groups
    }
}

pub(super) fn size_bytes(inputs: &[Input]) -> u64 {
    inputs.iter().map(|input| input.segment.size_bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Segments of ten offsets each. The one at offset `n` has timestamps from `n + 1` to `n + 9`.
    fn inputs(sizes: &[u64]) -> Vec<Input> {
        let input = |(base, &size_bytes): (i64, &u64)| Input {
            segment: SegmentSummary {
                base_offset: Offset(base),
                size_bytes,
                first_timestamp: base + 1,
                max_timestamp: base + 9,
                modified_ms: 0,
            },
            end_offset: Offset(base + 10),
        };
        (0..).step_by(10).zip(sizes).map(input).collect()
    }

    #[test]
    fn a_log_is_due_only_above_its_dirty_ratio() {
        let plan = |sizes, cleaned| Plan::new(inputs(sizes), Offset(cleaned), &TopicConfig::default(), 100);
        assert!(!plan(&[50, 50], 10).unwrap().is_due);
        assert!(plan(&[50, 51], 10).unwrap().is_due);
        assert_eq!(plan(&[50, 50], 15).unwrap().dirty, Offset(15)..Offset(20));
        assert!(plan(&[50, 50], 20).is_none());
        assert!(plan(&[], 0).is_none());
    }

    #[test]
    fn the_first_segment_within_the_minimum_lag_ends_the_plan() {
        let config = TopicConfig { min_compaction_lag_ms: 100, ..TopicConfig::default() };
        let end_at = |now_ms| Plan::new(inputs(&[1, 1, 1]), Offset(0), &config, now_ms).map(|plan| plan.dirty.end.0);
        assert_eq!([108, 109, 119, 500].map(end_at), [None, Some(10), Some(20), Some(30)]);
    }

    #[test]
    fn a_dirty_segment_past_the_maximum_lag_overrides_the_ratio() {
        let config = TopicConfig { max_compaction_lag_ms: Some(100), ..TopicConfig::default() };
        let is_due_at = |now_ms| Plan::new(inputs(&[99, 1]), Offset(10), &config, now_ms).unwrap().is_due;
        assert_eq!([111, 112].map(is_due_at), [false, true]);
    }

    #[test]
    fn segments_merge_while_their_bytes_and_offsets_fit_one() {
        let config = TopicConfig { segment_bytes: 100, ..TopicConfig::default() };
        let mut plan = Plan::new(inputs(&[60, 40, 1, 200, 1, 1]), Offset(0), &config, 100).unwrap();
        assert_eq!(plan.groups(Offset(60), &config), [0..2, 2..3, 3..4, 4..6]);
        assert_eq!(plan.groups(Offset(21), &config), [0..2, 2..3]);
        plan.inputs[5].end_offset = Offset(1 << 32);
        assert_eq!(plan.groups(Offset(60), &config)[3..], [4..5, 5..6]);
    }
}
