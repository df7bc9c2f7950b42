//! Who is in a group, by member id and by instance id. Both protocols identify members this way.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;

use super::limits::NAME_CHARGE_BYTES;
use super::records::Protocol;
use super::tally::Count;
use super::{Text, keep};

#[derive(Debug, PartialEq)]
pub struct Roster<M> {
    pub members: BTreeMap<Text, M>,
    /// The member id of each static member.
    instances: BTreeMap<Text, Text>,
}

impl<M> Default for Roster<M> {
    fn default() -> Self {
        Self { members: BTreeMap::new(), instances: BTreeMap::new() }
    }
}

impl<M> Roster<M> {
    pub fn holder_of(&self, instance: Option<&Text>) -> Option<&Text> {
        self.instances.get(instance?)
    }

    pub fn index_instance(&mut self, count: Count, id: &Text, instance: Option<&Text>) {
        let Some(instance) = instance else { return };
        match count {
            Count::In => drop(self.instances.insert(instance.clone(), id.clone())),
            // In a compacted log a successor's record may come before its predecessor's tombstone.
            Count::Out if self.instances.get(instance) == Some(id) => drop(self.instances.remove(instance)),
            Count::Out => {}
        }
    }

    /// Finds the sender of a request, and its id as it is stored.
    pub fn identify(&self, id: &Text, instance: Option<&Text>) -> Result<(Text, &M), ResponseError> {
        if instance.is_some() && self.holder_of(instance).ok_or(ResponseError::UnknownMemberId)? != id {
            return Err(ResponseError::FencedInstanceId);
        }
        self.members.get_key_value(id).map(|(id, member)| (id.clone(), member)).ok_or(ResponseError::UnknownMemberId)
    }

    /// Finds a member that is to leave. An operator names a static one by its instance id alone.
    pub fn identify_leaver(&self, leaver: &MemberIdentity) -> Result<Text, ResponseError> {
        let instance = leaver.group_instance_id.as_ref();
        let id = self.holder_of(instance).filter(|_| leaver.member_id.is_empty()).unwrap_or(&leaver.member_id);
        self.identify(id, instance).map(|(id, _)| id)
    }
}

/// Copies the protocols that a classic member offers, keeping the first of each name.
pub fn keep_protocols(offered: &[JoinGroupRequestProtocol]) -> Vec<Protocol> {
    let mut seen = BTreeSet::new();
    let distinct = offered.iter().filter(|protocol| seen.insert(&protocol.name));
    distinct.map(|one| Protocol { name: keep(&one.name), metadata: Bytes::copy_from_slice(&one.metadata) }).collect()
}

pub fn protocols_size_bytes(protocols: &[Protocol]) -> usize {
    protocols.iter().map(|protocol| NAME_CHARGE_BYTES + protocol.name.len() + protocol.metadata.len()).sum()
}
