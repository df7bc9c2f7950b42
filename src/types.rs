//! Ids, offsets, epochs and time, as newtypes.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl $name {
            /// Reads a wire value, where anything negative means "none".
            pub fn from_wire(value: $inner) -> Option<Self> {
                (value >= 0).then_some(Self(value))
            }

            /// Gives the wire value, which is -1 for "none".
            pub fn to_wire(value: Option<Self>) -> $inner {
                value.map_or(-1, |known| known.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It is written as Kafka writes it: 22 characters of URL-safe base64.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        impl $name {
            /// Draws an id that does not start with a dash, which a command line would take for a flag.
            pub fn random() -> Self {
                loop {
                    let id = Self(Uuid::new_v4());
                    if !id.to_string().starts_with('-') {
                        return id;
                    }
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&URL_SAFE_NO_PAD.encode(self.0.as_bytes()))
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                let bytes = URL_SAFE_NO_PAD.decode(text).map_err(|_| InvalidId)?;
                Uuid::from_slice(&bytes).map(Self).map_err(|_| InvalidId)
            }
        }
    };
}

number! {
    /// A node's `node.id`.
    NodeId(i32)
}
number! {
    /// A position in a partition's log.
    Offset(i64)
}
number! {
    /// Counts the changes of a partition's leader.
    LeaderEpoch(i32)
}
number! {
    /// Counts the changes of a partition's leader, replicas and ISR.
    PartitionEpoch(i32)
}
number! {
    /// Names one run of a broker. A later run has a higher one.
    BrokerEpoch(i64)
}
number! {
    /// Names an idempotent producer. No id is handed out twice.
    ProducerId(i64)
}

identifier! {
    /// Names one life of a topic: a topic that is deleted and created again has a new one.
    TopicId
}
identifier! {
    /// Names one log folder, wherever it is mounted.
    DirectoryId
}

/// Text that is not an id.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an id is 22 characters of URL-safe base64")]
pub struct InvalidId;

impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0 + records)
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0 - earlier.0
    }
}

/// One partition of one life of a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

/// The time, as the caller of a state machine supplies it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For deadlines. It never moves back, and means nothing after a restart.
    pub monotonic_ms: u64,
    /// For what is stored or shown: milliseconds since the Unix epoch.
    pub wall_ms: i64,
}

impl Now {
    /// By how much the wall clock was set forward since `earlier`. Negative if it was set back.
    pub fn jump_ms(self, earlier: Self) -> i64 {
        self.wall_ms - earlier.wall_ms - (self.monotonic_ms - earlier.monotonic_ms) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_back_from_its_text() {
        let id: TopicId = "MkU3OEVBNTcwNTJENDM2Qg".parse().unwrap();
        assert_eq!(id.0.as_bytes(), b"2E78EA57052D436B");
        assert_eq!(id.to_string(), "MkU3OEVBNTcwNTJENDM2Qg");
        assert_eq!("too-short".parse::<TopicId>(), Err(InvalidId));
    }

    #[test]
    fn negative_wire_values_mean_none() {
        assert_eq!(Offset::from_wire(-1), None);
        assert_eq!(Offset::from_wire(0), Some(Offset(0)));
        assert_eq!(LeaderEpoch::to_wire(None), -1);
    }
}
