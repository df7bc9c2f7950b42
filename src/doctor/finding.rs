//! One thing that is wrong, and what to do about it.

use std::fmt;

use serde::{Serialize, Serializer};

use super::words::harmless;
use crate::types::NodeId;

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Clients are failing, or soon will be.
    Critical,
    /// It limits throughput, or puts records at risk.
    Warning,
    /// It wastes something.
    Notice,
}

/// Of two findings of one severity, the one listed earlier here comes first: causes before their effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Id {
    UnreachableAdvertisedListener,
    CertificateExpiring,
    FolderOffline,
    DamagedSegment,
    DiskFilling,
    UnderReplicated,
    AccessDenied,
    MissingTopic,
    ConsumerEvicted,
    DiskSaturated,
    CpuSaturated,
    HotShard,
    SocketBuffer,
    TooManyPartitions,
    WeakDurability,
    ForcedFlush,
    SmallBatches,
    IdleConsumers,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    /// `None` if it concerns the whole cluster.
    pub node: Option<NodeId>,
    /// One line.
    pub evidence: String,
    /// Two lines: the change in words, then the command or the client's setting that makes it.
    pub advice: String,
}

impl Finding {
    pub(super) fn new(id: Id, severity: Severity, node: Option<NodeId>, evidence: &str, advice: Advice) -> Self {
        let advice = format!("{}\n{}", harmless(&advice.change), harmless(&advice.command));
        Self { id, severity, node, evidence: harmless(evidence), advice }
    }

    /// The two lines of the advice.
    pub fn change_and_command(&self) -> (&str, &str) {
        self.advice.split_once('\n').unwrap_or((&self.advice, ""))
    }
}

pub(super) struct Advice {
    change: String,
    command: String,
}

impl Advice {
    pub fn new(change: impl Into<String>, command: impl Into<String>) -> Self {
        Self { change: change.into(), command: command.into() }
    }

    /// A broker setting that is read at the start.
    pub fn restart(change: impl Into<String>, key: &str, value: impl fmt::Display) -> Self {
        Self::new(change, format!("ringway start CONFIG --set {key}={value}"))
    }
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Warning => "warning",
            Self::Notice => "notice",
        }
    }
}

impl Id {
    pub fn name(self) -> &'static str {
        match self {
            Self::UnreachableAdvertisedListener => "unreachable-advertised-listener",
            Self::CertificateExpiring => "certificate-expiring",
            Self::FolderOffline => "folder-offline",
            Self::DamagedSegment => "damaged-segment",
            Self::DiskFilling => "disk-filling",
            Self::UnderReplicated => "under-replicated",
            Self::AccessDenied => "access-denied",
            Self::MissingTopic => "missing-topic",
            Self::ConsumerEvicted => "consumer-evicted",
            Self::DiskSaturated => "disk-saturated",
            Self::CpuSaturated => "cpu-saturated",
            Self::HotShard => "hot-shard",
            Self::SocketBuffer => "socket-buffer",
            Self::TooManyPartitions => "too-many-partitions",
            Self::WeakDurability => "weak-durability",
            Self::ForcedFlush => "forced-flush",
            Self::SmallBatches => "small-batches",
            Self::IdleConsumers => "idle-consumers",
        }
    }
}

impl Serialize for Severity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
