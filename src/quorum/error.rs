//! Why the quorum cannot start or go on.

use std::io;
use std::path::PathBuf;

use crate::log::names::METADATA_FOLDER;
use crate::metadata::{DecodeError, ImageError};
use crate::types::NodeId;

/// A fault that stops the node. Each message gives the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(
        "the metadata log {} is damaged at byte {position}: {problem}. It was left as it is\n  \
         try: on a single node, restore it from a backup; if a majority of the voters is running, remove it",
        path.display()
    )]
    Damaged { path: PathBuf, position: u64, problem: &'static str },

    #[error("the metadata log is damaged: a frame does not follow from those before it. It was left as it is")]
    Disordered,

    #[error("the metadata log {} was written by a later release of Ringway: {problem}", path.display())]
    TooNew { path: PathBuf, problem: String },

    #[error("the metadata log was written by a later release of Ringway: {0}")]
    Records(#[from] DecodeError),

    #[error(
        "the metadata log belongs to {found}, and this is {expected}\n  try: check metadata.log.dir, node.id and CLUSTER_ID"
    )]
    Foreign { found: String, expected: String },

    #[error(
        "the log folders hold partitions, but the metadata log ({METADATA_FOLDER}) is missing, and no other voter has \
         one. A new cluster would not know those partitions, so none was founded\n  \
         try: check metadata.log.dir, restore the log from a backup, or empty log.dirs to start afresh"
    )]
    Missing,

    #[error(
        "this cluster's voters are nodes {0}, and the settings say otherwise. Voters cannot be added or removed\n  \
         try: restore controller.quorum.voters and process.roles, or set log.dirs to an empty folder"
    )]
    OtherVoters(String),

    #[error("node {by} refuses this node: {reason}")]
    Refused { by: NodeId, reason: String },

    #[error("another process has registered as broker {0}\n  try: give each node a node.id of its own")]
    Superseded(NodeId),

    #[error("cannot load the metadata: {0}")]
    Image(#[from] ImageError),

    #[error("Raft refuses the metadata log: {0}")]
    Raft(#[from] raft::Error),

    #[error("cannot start a thread for the quorum: {0}")]
    Thread(io::Error),
}
