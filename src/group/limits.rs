//! The fixed bounds on a group, and what each kept thing is charged against the memory budget.
//!
//! A charge covers a thing's own struct, its share of the maps that index it, and its timers. The
//! bytes of its names and metadata are charged on top.

/// The most that the members of one group may hold, since a classic group is stored as one record.
pub const MEMBERS_MAX_BYTES: usize = 32 << 20;
/// Member ids that one group has handed out and that have not yet been used to join.
pub const PENDING_IDS_MAX: usize = 10_000;
/// How long a first join may wait. A client that gave up on it has no id with which to leave.
pub const FIRST_JOIN_MAX_MS: i32 = 300_000;
/// How much of a client id or instance id goes into a member id.
pub const MEMBER_ID_PREFIX_MAX_BYTES: usize = 1024;
/// The keys and values of one commit, as Apache's default `max.message.bytes` bounds them.
pub const COMMIT_MAX_BYTES: usize = 1 << 20;
/// Different regular expressions in one group. All are matched again when topics change.
pub const PATTERNS_MAX: usize = 256;
/// The compiled size of one regular expression.
pub const PATTERN_MAX_BYTES: usize = 1 << 20;
/// Events in one group's history.
pub const HISTORY_MAX_EVENTS: usize = 32;
/// How much of a client's id or reason an event quotes.
pub const QUOTE_MAX_BYTES: usize = 255;
/// Groups that one step expires or sweeps, so that the shard can serve requests in between.
pub const GROUPS_PER_STEP: usize = 256;
/// New groups leave one part in this many of the budget to those that exist, so that their members can come back.
pub const NEW_GROUPS_SPARE: usize = 8;
/// Members and offsets leave this part to assignments, which grow with the topics and cannot be refused.
pub const MEMBERS_SPARE: usize = 16;

pub const GROUP_CHARGE_BYTES: usize = 4096;
pub const MEMBER_CHARGE_BYTES: usize = 2048;
pub const OFFSET_CHARGE_BYTES: usize = 256;
pub const TOPIC_CHARGE_BYTES: usize = 1024;
/// For a topic name, a protocol, a pending member id or an event.
pub const NAME_CHARGE_BYTES: usize = 192;
pub const PARTITION_CHARGE_BYTES: usize = 64;
