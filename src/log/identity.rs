//! The file that says whose a log folder is.
//!
//! It is text, so that an operator can read it. Its first line gives the format version of the whole folder, and its
//! last a CRC-32C of the lines before.

use crate::checksum::crc32c;
use crate::types::{DirectoryId, NodeId};

/// The version of a log folder's layout.
pub(super) const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub cluster_id: String,
    pub node_id: NodeId,
    pub directory_id: DirectoryId,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    Damaged,
    Newer(u32),
}

impl Identity {
    pub fn encode(&self) -> String {
        let Self { cluster_id, node_id, directory_id } = self;
        let lines = format!(
            "version={FORMAT_VERSION}\nnode.id={node_id}\ndirectory.id={directory_id}\ncluster.id={cluster_id}\n"
        );
        format!("{lines}checksum={:08x}\n", crc32c(lines.as_bytes()))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let text = String::from_utf8_lossy(bytes);
        match text.lines().next().and_then(|line| line.strip_prefix("version=")?.parse().ok()) {
            Some(version) if version > FORMAT_VERSION => Err(Unreadable::Newer(version)),
            _ => Self::parse(&text).filter(|identity| identity.encode() == text).ok_or(Unreadable::Damaged),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (node_id, rest) = text.split_once("\nnode.id=")?.1.split_once("\ndirectory.id=")?;
        let (directory_id, rest) = rest.split_once("\ncluster.id=")?;
        Some(Self {
            cluster_id: rest.rsplit_once("\nchecksum=")?.0.to_owned(),
            node_id: NodeId(node_id.parse().ok()?),
            directory_id: directory_id.parse().ok()?,
        })
    }
}
