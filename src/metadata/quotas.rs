//! The quotas of clients and of addresses, and which of them applies to whom.
//!
//! The types that a record holds are part of its stored form.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

/// One user, client id or address, or all those that have no quota of their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Who {
    Default,
    Named(Arc<str>),
}

/// What quotas are set on: a user, a client id or both, or else an address.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Entity {
    pub user: Option<Who>,
    pub client: Option<Who>,
    pub ip: Option<Who>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QuotaKey {
    ProducerByteRate,
    ConsumerByteRate,
    /// Of one core.
    RequestPercentage,
    /// Partitions created or deleted per second.
    ControllerMutationRate,
    ConnectionCreationRate,
}

/// Every value is above zero.
pub type QuotaValues = BTreeMap<QuotaKey, f64>;

/// The quota that applies to one client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit {
    pub value: f64,
    /// Whether each user has it to itself. If not, all users with the client id spend it together.
    pub is_per_user: bool,
    /// Whether each client id has it to itself. If not, all clients of the user spend it together.
    pub is_per_client: bool,
}

/// The quotas of all entities. A clone shares everything.
#[derive(Clone, Debug, Default)]
pub struct Quotas {
    by_entity: OrdMap<Entity, QuotaValues>,
    /// Shared by all clones, until one of them changes.
    identity: Arc<()>,
}

impl Who {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Default => None,
            Self::Named(name) => Some(name),
        }
    }
}

impl Entity {
    /// The part of this type, as the wire names it.
    pub fn part_mut(&mut self, kind: &str) -> Option<&mut Option<Who>> {
        match kind {
            "user" => Some(&mut self.user),
            "client-id" => Some(&mut self.client),
            "ip" => Some(&mut self.ip),
            _ => None,
        }
    }

    /// The parts that it has, each with its type.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &Who)> {
        let parts = [("user", &self.user), ("client-id", &self.client), ("ip", &self.ip)];
        parts.into_iter().filter_map(|(kind, who)| Some((kind, who.as_ref()?)))
    }
}

impl QuotaKey {
    pub fn name(self) -> &'static str {
        match self {
            Self::ProducerByteRate => "producer_byte_rate",
            Self::ConsumerByteRate => "consumer_byte_rate",
            Self::RequestPercentage => "request_percentage",
            Self::ControllerMutationRate => "controller_mutation_rate",
            Self::ConnectionCreationRate => "connection_creation_rate",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        use QuotaKey::*;
        let keys =
            [ProducerByteRate, ConsumerByteRate, RequestPercentage, ControllerMutationRate, ConnectionCreationRate];
        keys.into_iter().find(|key| key.name() == name)
    }
}

impl PartialEq for Quotas {
    fn eq(&self, other: &Self) -> bool {
        self.by_entity == other.by_entity
    }
}

impl Quotas {
    pub fn is_empty(&self) -> bool {
        self.by_entity.is_empty()
    }

    /// How many entities have quotas.
    pub fn len(&self) -> usize {
        self.by_entity.len()
    }

    /// Whether one is a clone of the other. It takes no time, unlike a comparison.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.identity, &other.identity)
    }

    pub fn get(&self, entity: &Entity) -> Option<&QuotaValues> {
        self.by_entity.get(entity)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&Entity, &QuotaValues)> {
        self.by_entity.iter()
    }

    /// The most specific quota of this kind for a client, in Apache's order. One without an id has only its user's.
    pub fn limit(&self, user: &str, client_id: &str, key: QuotaKey) -> Option<Limit> {
        let users = [Some(Who::Named(user.into())), Some(Who::Default), None];
        let clients = [Some(Who::Named(client_id.into())), Some(Who::Default), None];
        let candidates = users.iter().flat_map(|user| clients.iter().map(move |client| (user, client)));
        candidates.filter(|(_, client)| client.is_none() || !client_id.is_empty()).find_map(|(user, client)| {
            let entity = Entity { user: user.clone(), client: client.clone(), ip: None };
            Some(Limit {
                value: *self.get(&entity)?.get(&key)?,
                is_per_user: user.is_some(),
                is_per_client: client.is_some(),
            })
        })
    }

    pub(super) fn replace(&mut self, entity: Entity, values: QuotaValues) {
        if values.is_empty() {
            self.by_entity.remove(&entity);
        } else {
            self.by_entity.insert(entity, values);
        }
        self.identity = Arc::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_quota_of_each_kind_applies() {
        let (own, named, default) =
            (Some(Who::Named("alice".into())), Some(Who::Named("a".into())), Some(Who::Default));
        let least_specific_first = [
            (&None, &default),
            (&None, &named),
            (&default, &None),
            (&default, &default),
            (&default, &named),
            (&own, &None),
            (&own, &default),
            (&own, &named),
        ];
        let mut quotas = Quotas::default();
        for ((user, client), rank) in least_specific_first.into_iter().zip(1..) {
            let (entity, value) = (Entity { user: user.clone(), client: client.clone(), ip: None }, f64::from(rank));
            quotas.replace(entity, [(QuotaKey::ProducerByteRate, value)].into());
            assert_eq!(
                quotas.limit("alice", "a", QuotaKey::ProducerByteRate),
                Some(Limit { value, is_per_user: user.is_some(), is_per_client: client.is_some() })
            );
            assert_eq!(quotas.limit("alice", "a", QuotaKey::ConsumerByteRate), None);
        }
        assert_eq!(quotas.limit("bob", "a", QuotaKey::ProducerByteRate).unwrap().value, 5.0, "the default user's");
    }
}
