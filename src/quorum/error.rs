//! Why the quorum cannot start or go on.

use std::io;
use std::path::PathBuf;

use crate::metadata::ImageError;

/// A fault that stops the node. Each message gives the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
pub enum QuorumError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(
        "the metadata log {} is damaged at byte {position}: {problem}. It was left as it is; restore it from a backup",
        path.display()
    )]
    Damaged { path: PathBuf, position: u64, problem: &'static str },

    #[error("the metadata log {} was written by a later release of Ringway: {problem}", path.display())]
    TooNew { path: PathBuf, problem: String },

    #[error(
        "the metadata log {} belongs to {found}, and this is {expected}. Check metadata.log.dir, node.id and CLUSTER_ID",
        path.display()
    )]
    Foreign { path: PathBuf, found: String, expected: String },

    #[error("cannot load the metadata: {0}")]
    Image(#[from] ImageError),

    #[error("Raft refuses the metadata log: {0}")]
    Raft(#[from] raft::Error),

    #[error("cannot start the quorum's thread: {0}")]
    Thread(io::Error),
}
