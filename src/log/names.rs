//! What the files and folders of the log are called.
//!
//! A name parses only if formatting the result gives the same name, so no two entries claim one meaning.

use std::ops::Range;

use crate::types::{Offset, PartitionId, TopicId};

/// The folder of the metadata log, inside a log folder.
pub const METADATA_FOLDER: &str = "__ringway_metadata";

pub(super) const IDENTITY: &str = "ringway.identity";
pub(super) const ROSTER: &str = "ringway.folders";
pub(super) const CHECKPOINT: &str = "ringway.checkpoint";
pub(super) const CLEAN_STOP: &str = "ringway.clean-stop";
pub(super) const DELETED_SUFFIX: &str = "-delete";
pub(super) const STRAY_SUFFIX: &str = "-stray";
pub(super) const FUTURE_SUFFIX: &str = "-future";

/// The offsets that a name, a checkpoint or a leader may give: far beyond any real one, and far from overflow.
pub(super) const OFFSETS: Range<Offset> = Offset(0)..Offset(1 << 62);

const TOPIC_ID_PREFIX: &str = "topic-id.";
const OFFSET_DIGITS: usize = 20;
/// How much of a topic's name a retired folder keeps. With the index, an id and a suffix it fits in 255 bytes.
const RETIRED_TOPIC_MAX_BYTES: usize = 200;

/// The files that are named after an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    Log,
    OffsetIndex,
    TimeIndex,
    Summary,
    Snapshot,
    /// A segment that the cleaner is writing.
    Draft,
    /// Empty. The log is compacted below its offset.
    Cleaned,
    /// Aborted transactions, the last of which has its marker at the file's offset.
    Aborts,
}

impl FileKind {
    /// What is derived from a segment, with the file that vouches for the others first.
    pub const DERIVED: [Self; 3] = [Self::Summary, Self::OffsetIndex, Self::TimeIndex];

    fn extension(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::OffsetIndex => "index",
            Self::TimeIndex => "timeindex",
            Self::Summary => "summary",
            Self::Snapshot => "state",
            Self::Draft => "draft",
            Self::Cleaned => "cleaned",
            Self::Aborts => "aborts",
        }
    }

    pub fn name(self, offset: Offset) -> String {
        format!("{:0OFFSET_DIGITS$}.{}", offset.0, self.extension())
    }

    pub fn parse(name: &str) -> Option<(Self, Offset)> {
        let (digits, extension) = name.split_once('.')?;
        if digits.len() != OFFSET_DIGITS || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let mut kinds =
            [Self::Log, Self::Snapshot, Self::Draft, Self::Cleaned, Self::Aborts].into_iter().chain(Self::DERIVED);
        let kind = kinds.find(|kind| kind.extension() == extension)?;
        Some((kind, parse_offset(digits)?))
    }
}

fn parse_offset(digits: &str) -> Option<Offset> {
    digits.parse().ok().map(Offset).filter(|offset| OFFSETS.contains(offset))
}

/// A compacted segment that is to replace all those that start within `offsets`.
pub(super) fn swap_file(offsets: &Range<Offset>) -> String {
    format!("{:0OFFSET_DIGITS$}-{:0OFFSET_DIGITS$}.swap", offsets.start.0, offsets.end.0)
}

pub(super) fn parse_swap_file(name: &str) -> Option<Range<Offset>> {
    let (start, end) = name.strip_suffix(".swap")?.split_once('-')?;
    let offsets = parse_offset(start)?..parse_offset(end)?;
    (!offsets.is_empty() && swap_file(&offsets) == name).then_some(offsets)
}

/// The id is the name of an empty file: that is atomic, takes no disk block, and is read by listing the folder.
pub(super) fn topic_id_file(topic: TopicId) -> String {
    format!("{TOPIC_ID_PREFIX}{topic}")
}

pub(super) fn parse_topic_id_file(name: &str) -> Option<TopicId> {
    name.strip_prefix(TOPIC_ID_PREFIX)?.parse().ok()
}

pub(super) fn partition_folder(topic_name: &str, index: i32) -> String {
    format!("{topic_name}-{index}")
}

pub(super) fn parse_partition_folder(name: &str) -> Option<(&str, i32)> {
    let (topic_name, index) = name.rsplit_once('-')?;
    let index = index.parse().ok()?;
    (!topic_name.is_empty() && partition_folder(topic_name, index) == name).then_some((topic_name, index))
}

/// The name of a partition's folder once it is deleted or set aside.
pub(super) fn retired_folder(topic_name: &str, index: i32, topic: TopicId, suffix: &str) -> String {
    let shortened = &topic_name[..topic_name.floor_char_boundary(RETIRED_TOPIC_MAX_BYTES)];
    format!("{shortened}-{index}.{topic}{suffix}")
}

/// Whether [`retired_folder`] made this name with [`DELETED_SUFFIX`]. An operator's `to-delete` is not ours to remove.
pub(super) fn is_deleted_folder(name: &str) -> bool {
    let parts = name.strip_suffix(DELETED_SUFFIX).and_then(|rest| rest.rsplit_once('.'));
    parts.is_some_and(|(_, topic)| topic.parse::<TopicId>().is_ok())
}

/// The partition whose copy [`retired_folder`] named with [`FUTURE_SUFFIX`].
pub(super) fn parse_future_folder(name: &str) -> Option<PartitionId> {
    let (partition, topic) = name.strip_suffix(FUTURE_SUFFIX)?.rsplit_once('.')?;
    Some(PartitionId { topic: topic.parse().ok()?, index: parse_partition_folder(partition)?.1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_we_would_write_parse() {
        assert_eq!(FileKind::Log.name(Offset(42)), "00000000000000000042.log");
        assert_eq!(FileKind::parse("00000000000000000042.state"), Some((FileKind::Snapshot, Offset(42))));
        for name in ["42.log", "+0000000000000000042.log", "99999999999999999999.log", "00000000000000000042.log.bak"] {
            assert_eq!(FileKind::parse(name), None, "{name}");
        }
        assert_eq!(FileKind::parse("00000000000000000042.cleaned"), Some((FileKind::Cleaned, Offset(42))));
        assert_eq!(parse_swap_file("00000000000000000007-00000000000000000042.swap"), Some(Offset(7)..Offset(42)));
        assert_eq!(parse_swap_file("7-42.swap"), None);
        assert_eq!(parse_partition_folder("a-b--7"), Some(("a-b-", 7)));
        for name in ["a", "-1", "a-01", "a-+1", "a-", METADATA_FOLDER] {
            assert_eq!(parse_partition_folder(name), None, "{name}");
        }
    }

    #[test]
    fn a_name_with_an_offset_that_could_overflow_is_not_ours() {
        let last = OFFSETS.end + -1;
        assert_eq!(FileKind::parse(&FileKind::Log.name(last)), Some((FileKind::Log, last)));
        for offset in [OFFSETS.end, Offset(i64::MAX)] {
            assert_eq!(FileKind::parse(&FileKind::Log.name(offset)), None);
            assert_eq!(parse_swap_file(&swap_file(&(Offset(0)..offset))), None);
        }
    }

    #[test]
    fn a_retired_name_fits_the_filesystem_and_is_no_partition() {
        let name = retired_folder(&"t".repeat(249), i32::MAX, TopicId::random(), DELETED_SUFFIX);
        assert!(name.len() <= 255);
        assert_eq!(parse_partition_folder(&name), None);
        assert!(is_deleted_folder(&name));
        assert!(!is_deleted_folder("notes.to-delete"));
    }
}
