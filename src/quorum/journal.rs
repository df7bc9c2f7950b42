//! One file of checksummed frames that survives a crash at any moment.
//!
//! ```text
//! file:  "RINGMETA"  version: u32  frame...
//! frame: size: u32  synced: u64  payload CRC: u32  CRC of the position and these three: u32  payload
//! ```
//!
//! Numbers are big-endian, and CRCs are CRC-32C. `synced` is how much of the file was known to be durable when the
//! frame was written.
//!
//! - The file gets its name by a rename, after a sync, so its first frame is never torn.
//! - A bad frame is damage if a later frame says that it had been synced. Otherwise a crash tore it, nothing in or
//!   after it was acknowledged, and it is cut. This holds in whatever order the disk stored the unsynced pages.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use super::QuorumError;
use crate::checksum::{crc32c, crc32c_append};
use crate::log::storage::with_descriptors;
use crate::runtime::with_room;

pub(super) const FILE_NAME: &str = "metadata.log";
const OWNER_ONLY: u32 = 0o600;
const DRAFT_NAME: &str = "metadata.log.new";

const MAGIC: &[u8; 8] = b"RINGMETA";
const FORMAT_VERSION: u32 = 1;
const FILE_HEADER_BYTES: usize = 12;
const FRAME_HEADER_BYTES: usize = 20;

/// The file, open for appending.
pub(super) struct Journal {
    path: PathBuf,
    file: File,
    size_bytes: u64,
    /// Zero until the file's name is known to be durable too.
    synced_bytes: u64,
}

/// The metadata holds passwords. Where the mode cannot be changed, as on another user's file, the node runs on.
fn keep_private(file: &File, path: &Path) -> Result<(), QuorumError> {
    let is_shared = file.metadata().map_err(failed("read", path))?.mode() & 0o077 != 0;
    if is_shared && let Err(error) = file.set_permissions(fs::Permissions::from_mode(OWNER_ONLY)) {
        tracing::warn!("others can read the secrets in {}, and `chmod 600` failed: {error}", path.display());
    }
    Ok(())
}

/// A frame that passed its checks.
struct Frame<'a> {
    payload: &'a [u8],
    synced_bytes: u64,
}

impl Journal {
    /// Opens the folder's journal, if it has one, and shows `visit` every payload. Only then is a torn tail cut.
    pub fn open(
        folder: &Path,
        visit: impl FnMut(&[u8]) -> Result<(), QuorumError>,
    ) -> Result<Option<Journal>, QuorumError> {
        let path = folder.join(FILE_NAME);
        let mut file = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(failed("open", &path))?,
        };
        keep_private(&file, &path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(failed("read", &path))?;
        let (end, synced_bytes) = read_frames(&path, &bytes, visit)?;
        let size_bytes = end as u64;
        let mut journal = Journal { path, file, size_bytes, synced_bytes };
        if end < bytes.len() {
            tracing::warn!("cut {} bytes of an unfinished write from {}", bytes.len() - end, journal.path.display());
            journal.file.set_len(size_bytes).map_err(failed("cut", &journal.path))?;
            // Or a second crash could bring whole frames of the old tail back, behind new ones.
            journal.sync()?;
        }
        Ok(Some(journal))
    }

    /// Durably replaces the folder's journal with one that holds these frames. A crash leaves the old or the new.
    pub fn create(folder: &Path, payloads: &[Vec<u8>]) -> Result<Journal, QuorumError> {
        fs::create_dir_all(folder).map_err(failed("create", folder))?;
        let (draft, path) = (folder.join(DRAFT_NAME), folder.join(FILE_NAME));
        let open = || File::options().write(true).create(true).truncate(true).mode(OWNER_ONLY).open(&draft);
        let file = with_descriptors(|| with_room(open)).map_err(failed("create", &draft))?;
        keep_private(&file, &draft)?;
        let mut journal = Journal { path: draft, file, size_bytes: 0, synced_bytes: 0 };
        journal.write(&[MAGIC.as_slice(), &FORMAT_VERSION.to_be_bytes()].concat())?;
        journal.append(payloads)?;
        journal.file.sync_data().map_err(failed("sync", &journal.path))?;

        fs::rename(&journal.path, &path).map_err(failed("rename", &journal.path))?;
        journal.path = path;
        journal.sync_name()?;
        journal.synced_bytes = journal.size_bytes;
        Ok(journal)
    }

    /// Adds one frame for each payload, without syncing.
    pub fn append(&mut self, payloads: &[Vec<u8>]) -> Result<(), QuorumError> {
        let mut bytes = Vec::with_capacity(payloads.iter().map(|payload| FRAME_HEADER_BYTES + payload.len()).sum());
        for payload in payloads {
            let start = bytes.len();
            bytes.put_u32(u32::try_from(payload.len()).expect("the controller's limits keep the metadata far smaller"));
            bytes.put_u64(self.synced_bytes);
            bytes.put_u32(crc32c(payload));
            bytes.put_u32(header_checksum(self.size_bytes + start as u64, &bytes[start..]));
            bytes.put_slice(payload);
        }
        self.write(&bytes)
    }

    /// Makes every frame durable. The next frame to be appended is the proof of it.
    pub fn sync(&mut self) -> Result<(), QuorumError> {
        self.file.sync_data().map_err(failed("sync", &self.path))?;
        if self.synced_bytes == 0 {
            self.sync_name()?;
        }
        self.synced_bytes = self.size_bytes;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), QuorumError> {
        with_room(|| self.file.write_all_at(bytes, self.size_bytes)).map_err(failed("write", &self.path))?;
        self.size_bytes += bytes.len() as u64;
        Ok(())
    }

    /// Syncs the folder, and its parent, because the folder may be as new as the file.
    fn sync_name(&self) -> Result<(), QuorumError> {
        for folder in self.path.ancestors().skip(1).take(2) {
            // The parent of a relative name of one part is the empty path.
            let folder = Path::new(".").join(folder);
            with_descriptors(|| File::open(&folder))
                .and_then(|opened| opened.sync_all())
                .map_err(failed("sync", &folder))?;
        }
        Ok(())
    }
}

/// Checks the folder's journal, if it has one, and changes nothing. Gives the size of a torn tail.
pub fn verify(folder: &Path) -> Result<usize, QuorumError> {
    let path = folder.join(FILE_NAME);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        read => read.map_err(failed("read", &path))?,
    };
    read_frames(&path, &bytes, |_| Ok(())).map(|(end, _)| bytes.len() - end)
}

/// Gives the end of the sound frames, and how much the last of them knew to be synced.
fn read_frames(
    path: &Path,
    bytes: &[u8],
    mut visit: impl FnMut(&[u8]) -> Result<(), QuorumError>,
) -> Result<(usize, u64), QuorumError> {
    check_file_header(path, bytes)?;

    let (mut end, mut synced_bytes) = (FILE_HEADER_BYTES, 0);
    while let Some(frame) = frame_at(bytes, end) {
        end += FRAME_HEADER_BYTES + frame.payload.len();
        synced_bytes = frame.synced_bytes;
        visit(frame.payload)?;
    }
    let size_bytes = end as u64;
    let mut later_frames = (end..bytes.len()).filter_map(|position| frame_at(bytes, position));
    if end == FILE_HEADER_BYTES || later_frames.any(|frame| frame.synced_bytes > size_bytes) {
        let problem = "a frame that had been synced is incomplete or fails its checksum";
        return Err(QuorumError::Damaged { path: path.to_owned(), position: size_bytes, problem });
    }

    Ok((end, synced_bytes))
}

fn check_file_header(path: &Path, bytes: &[u8]) -> Result<(), QuorumError> {
    match bytes.strip_prefix(MAGIC).and_then(|mut rest| rest.try_get_u32().ok()) {
        Some(FORMAT_VERSION) => Ok(()),
        Some(version) if version > FORMAT_VERSION => {
            let problem = format!("it has format version {version}, and this build reads only {FORMAT_VERSION}");
            Err(QuorumError::TooNew { path: path.to_owned(), problem })
        }
        _ => Err(QuorumError::Damaged { path: path.to_owned(), position: 0, problem: "it lacks its header" }),
    }
}

fn frame_at(bytes: &[u8], position: usize) -> Option<Frame<'_>> {
    let (header, rest) = bytes.get(position..)?.split_at_checked(FRAME_HEADER_BYTES)?;
    let (mut fields, mut checksum) = header.split_at(FRAME_HEADER_BYTES - size_of::<u32>());
    let position = position as u64;
    if header_checksum(position, fields) != checksum.get_u32() {
        return None;
    }
    let payload = rest.get(..fields.get_u32() as usize)?;
    let synced_bytes = fields.get_u64();
    (crc32c(payload) == fields.get_u32()).then_some(Frame { payload, synced_bytes })
}

/// Covers the position, so that a frame which turns up anywhere else is not believed.
fn header_checksum(position: u64, fields: &[u8]) -> u32 {
    crc32c_append(crc32c(&position.to_be_bytes()), fields)
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> QuorumError {
    move |cause| QuorumError::Io { action, path: path.to_owned(), cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reopen(folder: &Path, bytes: &[u8]) -> Result<Vec<Vec<u8>>, QuorumError> {
        fs::write(folder.join(FILE_NAME), bytes).unwrap();
        let mut payloads = Vec::new();
        Journal::open(folder, |payload| {
            payloads.push(payload.to_vec());
            Ok(())
        })?;
        Ok(payloads)
    }

    /// Gives the bytes of a journal with two synced frames and two unsynced ones, and where the unsynced start.
    fn sample(folder: &Path) -> (Vec<u8>, usize) {
        let mut journal = Journal::create(folder, &[b"first".to_vec()]).unwrap();
        journal.append(&[b"second".to_vec()]).unwrap();
        journal.sync().unwrap();
        journal.append(&[b"third".to_vec(), b"fourth".to_vec()]).unwrap();
        (fs::read(folder.join(FILE_NAME)).unwrap(), journal.synced_bytes as usize)
    }

    #[test]
    fn a_changed_byte_in_synced_data_is_reported_and_nothing_is_cut() {
        let folder = tempfile::tempdir().unwrap();
        let (whole, synced_bytes) = sample(folder.path());
        for position in 0..synced_bytes {
            let mut bytes = whole.clone();
            bytes[position] ^= 0x10;
            assert!(reopen(folder.path(), &bytes).is_err(), "byte {position}");
            assert_eq!(fs::read(folder.path().join(FILE_NAME)).unwrap(), bytes);
        }
    }

    #[test]
    fn a_hole_in_unsynced_data_is_a_torn_tail_even_if_a_whole_frame_follows() {
        let folder = tempfile::tempdir().unwrap();
        let (mut bytes, synced_bytes) = sample(folder.path());
        bytes[synced_bytes..][..FRAME_HEADER_BYTES].fill(0);
        assert_eq!(reopen(folder.path(), &bytes).unwrap(), [b"first".as_slice(), b"second"]);
        assert_eq!(fs::read(folder.path().join(FILE_NAME)).unwrap(), bytes[..synced_bytes]);
    }

    #[test]
    fn zeros_after_the_last_frame_are_cut() {
        let folder = tempfile::tempdir().unwrap();
        let (mut bytes, _) = sample(folder.path());
        bytes.extend([0; 4096]);
        assert_eq!(reopen(folder.path(), &bytes).unwrap().len(), 4);
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let folder = tempfile::tempdir().unwrap();
        let error = reopen(folder.path(), b"RINGMETA\0\0\0\x02").unwrap_err();
        assert!(error.to_string().contains("format version 2"), "{error}");
    }
}
