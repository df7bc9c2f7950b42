//! How a group stands, for those who watch its lag.

use super::Text;
use super::state::{Members, State};

/// What a group, or one of its offsets, takes in the figures beside its names.
const ENTRY_BYTES: usize = 48;

pub struct Standing {
    pub id: Text,
    pub state: &'static str,
    pub members: usize,
    /// By topic, each partition's committed offset.
    pub offsets: Vec<(Text, Vec<(i32, i64)>)>,
}

impl Standing {
    /// Gives `None` if the group needs more than `room_bytes`. Its id counts for each offset, as it does in labels.
    pub(super) fn of(id: &Text, group: &State, room_bytes: &mut usize) -> Option<Self> {
        let topics = || group.offsets.topics.iter();
        let offsets_bytes: usize = topics().map(|(name, all)| all.len() * (ENTRY_BYTES + id.len() + name.len())).sum();
        *room_bytes = room_bytes.checked_sub(ENTRY_BYTES + id.len() + offsets_bytes)?;
        let (state, members) = match &group.members {
            Members::Classic(classic) => (classic.state_name(), classic.roster.members.len()),
            Members::Consumers(consumers) => (consumers.state_name(), consumers.member_count()),
        };
        let offsets =
            topics().map(|(name, all)| (name.clone(), all.iter().map(|(index, it)| (*index, it.offset)).collect()));
        Some(Self { id: id.clone(), state, members, offsets: offsets.collect() })
    }
}
