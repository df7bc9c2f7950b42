//! Claims the configured log folders at start.
//!
//! - Every folder is inspected before any is changed, so a refusal leaves all of them as they were.
//! - The lock is an `flock` on the directory itself: it needs no file, and the kernel drops it when the process dies.
//! - Each folder is stamped atomically. After a crash half-way, the rest take their cluster id from those that were.
//! - Each folder lists the others, so a disk that is not mounted stops the start instead of emptying its partitions.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::FlockOperation;
use rustix::io::Errno;

use super::directory::{Directory, if_present};
use super::folder::Folder;
use super::identity::{FORMAT_VERSION, Identity, Unreadable};
use super::{checkpoint, names};
use crate::config::IoMode;
use crate::types::{BrokerEpoch, DirectoryId, NodeId};

/// This node's folders, locked.
#[derive(Debug)]
pub struct Folders {
    /// Empty on a node that has yet to learn it from the others.
    pub cluster_id: String,
    /// In the order of `log.dirs`.
    pub data: Vec<Arc<Folder>>,
    /// One of `data`, unless `metadata.log.dir` names another folder.
    pub metadata: Arc<Folder>,
}

/// Why the broker cannot use a folder, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("log folder {}: {problem}", path.display())]
pub struct FolderError {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}\n  try: make it a directory that this user may write to, or set log.dirs to one")]
    Io(#[from] io::Error),
    #[error("it is locked by another process\n  try: stop the broker that uses it, or set log.dirs to another folder")]
    Locked,
    #[error(
        "it holds Apache Kafka's data (meta.properties), which Ringway cannot take over and has not touched\n  \
         try: set log.dirs to an empty folder"
    )]
    Apache,
    #[error(
        "it holds {0:?} but no {identity}, so it is not Ringway's and has not been touched\n  \
         try: set log.dirs to an empty folder",
        identity = names::IDENTITY
    )]
    Foreign(String),
    #[error("its {} is damaged\n  try: restore that file, or set log.dirs to an empty folder", names::IDENTITY)]
    DamagedIdentity,
    #[error(
        "it has format version {0}, and this Ringway reads up to {FORMAT_VERSION}\n  \
         try: run the newer Ringway that wrote it"
    )]
    NewerFormat(u32),
    #[error(
        "it belongs to node {found}, but node.id is {expected}\n  \
         try: set node.id={found}, or set log.dirs to another folder"
    )]
    OtherNode { found: NodeId, expected: NodeId },
    #[error(
        "it belongs to cluster {found}, but {named_by} names cluster {expected}\n  \
         try: give CLUSTER_ID and log.dirs values that belong to one cluster"
    )]
    OtherCluster { found: String, expected: String, named_by: String },
    #[error("it is {}, or one lies inside the other\n  try: name separate folders in log.dirs, each once", .0.display())]
    Overlaps(PathBuf),
    #[error("it is a copy of {}: their directory ids are equal\n  try: remove one of them from log.dirs", .0.display())]
    Copy(PathBuf),
    #[error(
        "it holds the cluster's metadata, but the settings look for that in {}\n  \
         try: set metadata.log.dir to this folder",
        .0.display()
    )]
    MetadataElsewhere(PathBuf),
    #[error(
        "this node kept data in it, but now it is missing, empty or not in log.dirs\n  \
         try: mount its disk and name it in log.dirs; or, if its data is lost for good or was moved to the other \
         folders, delete {} from each of those",
        names::ROSTER
    )]
    Lost,
}

/// A folder that exists and is locked.
struct Inspected {
    directory: Directory,
    identity: Option<Identity>,
    holds_metadata: bool,
    /// The node's folders at its last start, if it had several: on each line a directory id, a space and a path.
    roster: String,
}

/// Locks the folders, creating and stamping those that are new. Without `cluster_id`, a first start draws one.
pub fn open_folders(
    log_dirs: &[PathBuf],
    metadata_dir: &Path,
    node_id: NodeId,
    cluster_id: Option<&str>,
    io_mode: IoMode,
) -> Result<Folders, FolderError> {
    open(log_dirs, metadata_dir, node_id, cluster_id, io_mode, false)
}

/// As [`open_folders`], for a node that joins others. New folders name no cluster until [`Folders::name_cluster`].
pub fn open_folders_to_join(
    log_dirs: &[PathBuf],
    metadata_dir: &Path,
    node_id: NodeId,
    cluster_id: Option<&str>,
    io_mode: IoMode,
) -> Result<Folders, FolderError> {
    open(log_dirs, metadata_dir, node_id, cluster_id, io_mode, true)
}

impl Folders {
    /// Stamps the folders that name no cluster yet.
    pub fn name_cluster(&mut self, cluster_id: &str) -> Result<(), FolderError> {
        for folder in self.data.iter().chain([&self.metadata]) {
            let bytes = folder.directory.read(names::IDENTITY).map_err(at(&folder.path))?.unwrap_or_default();
            let identity = Identity::decode(&bytes).map_err(|_| at(&folder.path)(Problem::DamagedIdentity))?;
            if identity.cluster_id.is_empty() {
                let named = Identity { cluster_id: cluster_id.to_owned(), ..identity };
                folder.directory.replace(names::IDENTITY, named.encode().as_bytes()).map_err(at(&folder.path))?;
            }
        }
        cluster_id.clone_into(&mut self.cluster_id);
        Ok(())
    }

    pub fn hold_partitions(&self) -> Result<bool, FolderError> {
        let mut is_found = false;
        for folder in &self.data {
            let look = |name: &str| is_found |= names::parse_partition_folder(name).is_some();
            Directory::open(&folder.path).and_then(|directory| directory.list(look)).map_err(at(&folder.path))?;
        }
        Ok(is_found)
    }

    /// The epoch at which the last run stopped cleanly, if every folder says so.
    pub fn clean_epoch(&self) -> Result<Option<BrokerEpoch>, FolderError> {
        let epochs = self.data.iter().map(|folder| checkpoint::clean_epoch(folder).map_err(at(&folder.path)));
        Ok(epochs.collect::<Result<Vec<_>, _>>()?.into_iter().min().flatten())
    }
}

fn open(
    log_dirs: &[PathBuf],
    metadata_dir: &Path,
    node_id: NodeId,
    cluster_id: Option<&str>,
    io_mode: IoMode,
    is_joining: bool,
) -> Result<Folders, FolderError> {
    let (paths, metadata_slot) = distinct_paths(log_dirs, metadata_dir)?;
    let found = paths.iter().map(|path| inspect(path).map_err(at(path))).collect::<Result<Vec<_>, _>>()?;
    let cluster_id = agree_on_cluster(&paths, &found, node_id, cluster_id)?;
    // A cluster id is written like any other id.
    let cluster_id = cluster_id.or((!is_joining).then(|| DirectoryId::random().to_string())).unwrap_or_default();

    // Starting with empty metadata, say after `log.dirs` was reordered, would make a stray of every partition.
    let holds_metadata = |slot: &usize| found[*slot].as_ref().is_some_and(|folder| folder.holds_metadata);
    if let Some(slot) = (0..paths.len()).find(holds_metadata).filter(|_| !holds_metadata(&metadata_slot)) {
        return Err(at(&paths[slot])(Problem::MetadataElsewhere(paths[metadata_slot].clone())));
    }
    require_all_present(&found)?;
    let rosters: Vec<_> = found.iter().map(|folder| folder.as_ref().map(|folder| folder.roster.clone())).collect();

    let mut data = Vec::new();
    for (path, inspected) in paths.iter().zip(found) {
        let stamp = if is_joining { String::new() } else { cluster_id.clone() };
        let fresh = Identity { cluster_id: stamp, node_id, directory_id: DirectoryId::random() };
        data.push(Arc::new(claim(path, inspected, &fresh, io_mode).map_err(at(path))?));
    }
    update_rosters(&data, &rosters)?;
    let metadata = Arc::clone(&data[metadata_slot]);
    data.truncate(log_dirs.len());
    Ok(Folders { cluster_id, data, metadata })
}

/// A partition without files looks like one that was never written, so nothing later could notice a missing folder.
fn require_all_present(found: &[Option<Inspected>]) -> Result<(), FolderError> {
    let identities = found.iter().flatten().filter_map(|folder| folder.identity.as_ref());
    let present: Vec<_> = identities.map(|identity| identity.directory_id).collect();
    let lines = found.iter().flatten().flat_map(|folder| folder.roster.lines());
    let mut listed =
        lines.filter_map(|line| line.split_once(' ')).filter_map(|(id, path)| Some((id.parse().ok()?, path)));
    listed.find(|(id, _)| !present.contains(id)).map_or(Ok(()), |(_, path)| Err(at(Path::new(path))(Problem::Lost)))
}

/// Runs once every folder is stamped, and before any holds a partition.
fn update_rosters(folders: &[Arc<Folder>], stored: &[Option<String>]) -> Result<(), FolderError> {
    let line = |folder: &Arc<Folder>| format!("{} {}\n", folder.directory_id, folder.path.display());
    let roster: String = folders.iter().map(line).collect();
    for (folder, stored) in folders.iter().zip(stored) {
        if folders.len() > 1 && stored.as_ref() != Some(&roster) {
            folder.directory.replace(names::ROSTER, roster.as_bytes()).map_err(at(&folder.path))?;
        }
    }
    Ok(())
}

fn at<E: Into<Problem>>(path: &Path) -> impl Fn(E) -> FolderError {
    move |problem| FolderError { path: path.to_owned(), problem: problem.into() }
}

/// The data folders, then the metadata folder unless it is one of them; and where in that list it is.
fn distinct_paths(log_dirs: &[PathBuf], metadata_dir: &Path) -> Result<(Vec<PathBuf>, usize), FolderError> {
    let mut paths = log_dirs.iter().map(|path| resolve(path).map_err(at(path))).collect::<Result<Vec<_>, _>>()?;
    let metadata_path = resolve(metadata_dir).map_err(at(metadata_dir))?;
    let metadata_slot = paths.iter().position(|path| *path == metadata_path).unwrap_or(paths.len());
    if metadata_slot == paths.len() {
        paths.push(metadata_path);
    }
    for (slot, path) in paths.iter().enumerate() {
        if let Some(other) = paths[..slot].iter().find(|other| other.starts_with(path) || path.starts_with(other)) {
            return Err(at(path)(Problem::Overlaps(other.clone())));
        }
    }
    Ok((paths, metadata_slot))
}

/// Like `canonicalize`, for a path whose last parts may not exist yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    if let Some(resolved) = if_present(path.canonicalize())? {
        return Ok(resolved);
    }
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = if_present(resolved.canonicalize())?.unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

fn inspect(path: &Path) -> Result<Option<Inspected>, Problem> {
    let Some(directory) = if_present(Directory::open(path))? else { return Ok(None) };
    match rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => return Err(Problem::Locked),
        locked => locked.map_err(io::Error::from)?,
    }
    if directory.contains("meta.properties")? {
        return Err(Problem::Apache);
    }
    let identity = match directory.read(names::IDENTITY)?.map(|bytes| Identity::decode(&bytes)) {
        Some(Ok(identity)) => Some(identity),
        Some(Err(Unreadable::Damaged)) => return Err(Problem::DamagedIdentity),
        Some(Err(Unreadable::Newer(version))) => return Err(Problem::NewerFormat(version)),
        None => {
            require_empty(&directory)?;
            None
        }
    };
    let holds_metadata = directory.contains(names::METADATA_FOLDER)?;
    let roster = String::from_utf8_lossy(&directory.read(names::ROSTER)?.unwrap_or_default()).into_owned();
    Ok(Some(Inspected { directory, identity, holds_metadata, roster }))
}

/// A fresh filesystem has `lost+found`, and volume managers leave hidden files.
fn require_empty(directory: &Directory) -> Result<(), Problem> {
    let mut foreign = None;
    directory.list(|name| {
        if foreign.is_none() && !name.starts_with('.') && name != "lost+found" {
            foreign = Some(name.to_owned());
        }
    })?;
    foreign.map_or(Ok(()), |name| Err(Problem::Foreign(name)))
}

/// Checks the identities against the settings and each other, and gives the cluster's id if any names it.
fn agree_on_cluster(
    paths: &[PathBuf],
    found: &[Option<Inspected>],
    node_id: NodeId,
    configured: Option<&str>,
) -> Result<Option<String>, FolderError> {
    let stamped: Vec<(&PathBuf, &Identity)> =
        paths.iter().zip(found).filter_map(|(path, found)| Some((path, found.as_ref()?.identity.as_ref()?))).collect();
    let (expected, named_by) = match (configured, stamped.iter().find(|(_, identity)| !identity.cluster_id.is_empty()))
    {
        (Some(cluster_id), _) => (cluster_id.to_owned(), "CLUSTER_ID".to_owned()),
        (None, Some((path, identity))) => (identity.cluster_id.clone(), path.display().to_string()),
        (None, None) => Default::default(),
    };
    for (slot, (path, identity)) in stamped.iter().enumerate() {
        if identity.cluster_id != expected && !identity.cluster_id.is_empty() {
            return Err(at(path)(Problem::OtherCluster { found: identity.cluster_id.clone(), expected, named_by }));
        }
        if identity.node_id != node_id {
            return Err(at(path)(Problem::OtherNode { found: identity.node_id, expected: node_id }));
        }
        if let Some((original, _)) = stamped[..slot].iter().find(|(_, seen)| seen.directory_id == identity.directory_id)
        {
            return Err(at(path)(Problem::Copy(original.to_path_buf())));
        }
    }
    Ok(Some(expected).filter(|id| !id.is_empty()))
}

fn claim(path: &Path, inspected: Option<Inspected>, fresh: &Identity, io_mode: IoMode) -> Result<Folder, Problem> {
    let mut created_levels = 0;
    let Inspected { directory, identity, .. } = match inspected {
        Some(inspected) => inspected,
        None => {
            created_levels = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
            std::fs::create_dir_all(path)?;
            // Anything but an empty folder means that another process is starting on the same path.
            inspect(path)?.filter(|created| created.identity.is_none()).ok_or(Problem::Locked)?
        }
    };
    for parent in path.ancestors().skip(1).take(created_levels) {
        Directory::open(parent)?.sync()?;
    }
    if identity.is_none() {
        // Whoever made the folder may not have synced its name. A parent that is closed to us is the operator's care.
        if let Some(Ok(parent)) = path.parent().filter(|_| created_levels == 0).map(Directory::open) {
            let _ = parent.sync();
        }
        directory.replace(names::IDENTITY, fresh.encode().as_bytes())?;
    }
    // Better to refuse now than to go offline at the first produce.
    let access = rustix::fs::Access::WRITE_OK;
    rustix::fs::accessat(&directory, ".", access, rustix::fs::AtFlags::EACCESS).map_err(io::Error::from)?;
    Ok(Folder::new(path.to_owned(), directory, identity.as_ref().unwrap_or(fresh).directory_id, io_mode)?)
}
