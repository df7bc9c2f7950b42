//! The wrapper around each of the log's own binary files.
//!
//! Four bytes name the kind of file, then come a CRC-32C of the rest, a 16-bit version (both big-endian) and the
//! value in postcard's encoding. The checksum covers the version, so damage is never taken for a newer format.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checksum::crc32c;

/// One kind of file, and the version of it that this build reads and writes.
pub(super) struct Envelope {
    pub magic: [u8; 4],
    pub version: u16,
}

impl Envelope {
    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let header = [&self.magic[..], &[0; 4], &self.version.to_be_bytes()].concat();
        let mut bytes = postcard::to_extend(value, header).expect("plain data always encodes");
        let checksum = crc32c(&bytes[8..]);
        bytes[4..8].copy_from_slice(&checksum.to_be_bytes());
        bytes
    }

    /// Gives `None` for a damaged file. A sound file of another version is an error: replacing it would lose data.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> io::Result<Option<T>> {
        let Some((version, body)) = self.unwrap(bytes) else { return Ok(None) };
        if version != self.version {
            let message = format!(
                "a file has format version {version}, and this Ringway reads version {}; run the newer Ringway that wrote it",
                self.version
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(postcard::from_bytes(body).ok())
    }

    fn unwrap<'a>(&self, bytes: &'a [u8]) -> Option<(u16, &'a [u8])> {
        let (checksum, covered) = bytes.strip_prefix(&self.magic)?.split_first_chunk()?;
        let (version, body) = covered.split_first_chunk()?;
        (u32::from_be_bytes(*checksum) == crc32c(covered)).then_some((u16::from_be_bytes(*version), body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Envelope = Envelope { magic: *b"TEST", version: 1 };

    #[test]
    fn any_cut_or_flipped_byte_reads_as_damage() {
        let bytes = FIRST.encode(&(7u64, "seven"));
        assert_eq!(FIRST.decode(&bytes).unwrap(), Some((7u64, "seven".to_owned())));
        for position in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[position] ^= 1;
            assert_eq!(FIRST.decode::<(u64, String)>(&flipped).unwrap(), None);
            assert_eq!(FIRST.decode::<(u64, String)>(&bytes[..position]).unwrap(), None);
        }
    }

    #[test]
    fn a_newer_version_is_refused_and_not_taken_for_damage() {
        let bytes = Envelope { version: 2, ..FIRST }.encode(&7u64);
        assert_eq!(FIRST.decode::<u64>(&bytes).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }
}
