//! The framings that clients write, and the limit on inflating.

use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use super::*;

const COMPRESSED: [Codec; 4] = [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
const TEXT: &[u8] = b"a body, a body, a body, a body, and a little more";

fn compressed(codec: Codec, plain: &[u8]) -> Vec<u8> {
    compress::unsealed_batch(codec, Some(1), plain, usize::MAX).unwrap().split_off(HEADER_BYTES)
}

fn inflated(codec: Codec, body: &[u8], limit_bytes: usize) -> Result<Vec<u8>, FormatError> {
    Inflater::new(limit_bytes).inflate(codec, body).map(<[u8]>::to_vec)
}

fn is_undecodable(codec: Codec, body: &[u8]) -> bool {
    matches!(inflated(codec, body, 1000), Err(FormatError::Undecodable { .. }))
}

fn lz4_frame(info: FrameInfo) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(TEXT).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_body_may_inflate_to_the_limit_and_not_a_byte_more() {
    // The larger body outgrows the first buffer, and the noise is stored by lz4 as it is.
    let mut rng = Rng::with_seed(5);
    for plain in [TEXT.to_vec(), vec![7; 300_000], (0..500).map(|_| rng.u8(..)).collect()] {
        for codec in COMPRESSED {
            let (body, limit_bytes) = (compressed(codec, &plain), plain.len() - 1);
            assert!(inflated(codec, &body, plain.len()).unwrap() == plain, "{codec}");
            assert_eq!(
                inflated(codec, &body, limit_bytes),
                Err(FormatError::InflatesTooFar { limit_bytes }),
                "{codec}"
            );
        }
    }
}

#[test]
fn a_body_cut_anywhere_never_gives_the_whole_text() {
    for codec in COMPRESSED {
        let body = compressed(codec, TEXT);
        for cut in 0..body.len() {
            assert!(inflated(codec, &body[..cut], 1000).unwrap_or_default().is_empty(), "{codec} cut at {cut}");
        }
    }
}

#[test]
fn bytes_after_the_compressed_stream_are_refused() {
    for codec in COMPRESSED {
        assert!(is_undecodable(codec, &[&compressed(codec, TEXT)[..], b"\x7f"].concat()), "{codec}");
    }
}

#[test]
fn streams_written_back_to_back_read_as_one() {
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Zstd] {
        assert_eq!(inflated(codec, &compressed(codec, TEXT).repeat(2), 1000), Ok(TEXT.repeat(2)), "{codec}");
    }
}

#[test]
fn gzip_may_carry_a_name_a_comment_and_extra_fields() {
    let builder = flate2::GzBuilder::new().filename("name").comment("comment").extra([1, 0, 3]);
    let mut encoder = builder.write(Vec::new(), flate2::Compression::fast());
    encoder.write_all(TEXT).unwrap();
    assert_eq!(inflated(Codec::Gzip, &encoder.finish().unwrap(), 1000).unwrap(), TEXT);
}

#[test]
fn snappy_may_be_a_bare_block() {
    let block = snap::raw::Encoder::new().compress_vec(TEXT).unwrap();
    assert_eq!(inflated(Codec::Snappy, &block, 1000).unwrap(), TEXT);
}

#[test]
fn a_snappy_length_that_its_block_cannot_reach_is_not_believed() {
    assert!(is_undecodable(Codec::Snappy, &[0xff, 0xff, 0xff, 0xff, 0x07, 0, 0]));
}

#[test]
fn lz4_may_carry_checksums_a_size_and_blocks_larger_than_the_limit() {
    let info = FrameInfo::new().block_size(BlockSize::Max4MB).content_size(Some(TEXT.len() as u64));
    let frame = lz4_frame(info.block_checksums(true).content_checksum(true));
    assert_eq!(inflated(Codec::Lz4, &frame, 1000).unwrap(), TEXT);
    for at in 0..frame.len() {
        let mut damaged = frame.clone();
        damaged[at] ^= 1;
        assert!(is_undecodable(Codec::Lz4, &damaged), "byte {at}");
    }
}

#[test]
fn linked_lz4_blocks_are_refused_because_java_cannot_read_them() {
    assert!(is_undecodable(Codec::Lz4, &lz4_frame(FrameInfo::new().block_mode(BlockMode::Linked))));
}

#[test]
fn a_zstd_window_may_exceed_the_limit_but_not_what_consumers_accept() {
    // A frame of unknown size, whose one block repeats a byte five times.
    let frame = |window_log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3, 5 << 3 | 0b011, 0, 0, b'z'];
    assert_eq!(inflated(Codec::Zstd, &frame(27), 1000).unwrap(), b"zzzzz");
    assert!(is_undecodable(Codec::Zstd, &frame(28)));
}

#[test]
fn a_higher_level_gives_a_smaller_batch() {
    let mut rng = Rng::with_seed(6);
    let words = (0..2000).flat_map(|_| format!("word{} ", rng.u8(..)).into_bytes());
    let contents = [Contents { value: Some(words.collect()), ..Contents::at(1) }];
    for (codec, low, high) in [(Codec::Gzip, 1, 9), (Codec::Zstd, -50, 22)] {
        let size_at = |level| fill(BatchBuilder::new(codec).level(level), &contents).len();
        assert!(size_at(high) < size_at(low), "{codec}");
    }
}
