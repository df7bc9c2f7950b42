//! A mutator for postcard, in which changing bytes at random seldom makes an extreme number and keeps the rest.

use crate::{joined, parts};

/// With zigzag, the odd ones are the least of their types and the even ones the greatest.
const EDGES: [u64; 10] =
    [0, 1, 0xfffe, 0xffff_fffe, 0xffff_ffff, (1 << 60) - 1, u64::MAX >> 1, u64::MAX - 3, u64::MAX - 1, u64::MAX];

/// One time in four, it puts an edge in the place of one varint, or drops a part. Gives the new size.
pub fn mutate(buffer: &mut [u8], size_bytes: usize, max_bytes: usize, seed: u32) -> usize {
    let mut random = fastrand::Rng::with_seed(seed.into());
    if random.u8(..4) > 0 || size_bytes == 0 {
        return libfuzzer_sys::fuzzer_mutate(buffer, size_bytes, max_bytes);
    }
    let mut parts = Vec::from_iter(parts(&buffer[1..size_bytes]).into_iter().map(Vec::from));
    let place = random.usize(..parts.len());
    if random.u8(..8) == 0 {
        parts.remove(place);
    } else {
        let (part, edge) = (&mut parts[place], EDGES[random.usize(..EDGES.len())]);
        let start = random.usize(..=part.len());
        let end = part[start..].iter().position(|byte| *byte < 0x80).map_or(part.len(), |last| start + last + 1);
        part.splice(start..end, postcard::to_stdvec(&edge).unwrap());
    }
    let mutated = joined(parts);
    let size_bytes = (1 + mutated.len()).min(max_bytes);
    buffer[1..size_bytes].copy_from_slice(&mutated[..size_bytes - 1]);
    size_bytes
}
