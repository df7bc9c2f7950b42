//! CRC-32C, which guards batches and all of our own files.

use crc_fast::{CrcAlgorithm, Digest};

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of some bytes and then `bytes`, given that of the first. That of none is 0.
pub fn crc32c_append(checksum: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!checksum));
    digest.update(bytes);
    digest.finalize() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_the_standard_checksum_however_the_bytes_are_split() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        let mut random = fastrand::Rng::with_seed(1);
        for size_bytes in (0..600).chain([4096, 70_000]) {
            let bytes: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(size_bytes).collect();
            let (head, tail) = bytes.split_at(random.usize(..=size_bytes));
            assert_eq!(crc32c_append(crc32c_append(0, head), tail), crc32c(&bytes));
        }
    }
}
