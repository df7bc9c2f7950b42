//! Decompresses a batch's body into one reused buffer, under a limit.
//!
//! - Each codec writes straight into that buffer, so no window, block or length that the input declares is ever
//!   allocated. When the buffer proves too small, it is replaced with a larger one and the codec starts again.
//! - Framing that a stock consumer cannot read is refused, since one stored batch of it would stop that consumer.

use flate2::{Crc, Decompress, FlushDecompress, Status};
use twox_hash::XxHash32;
use zstd::zstd_safe::{self, DCtx};

use super::compress::XERIAL_HEADER;
use super::{Codec, FormatError};

const BUFFER_FIRST_BYTES: usize = 256 * 1024;
/// A larger buffer is given back once its batch is done.
const BUFFER_KEPT_MAX_BYTES: usize = 4 * 1024 * 1024;
/// With this factor, the attempts that ran out of room cost at most a third of the last buffer's size.
const BUFFER_GROWTH: usize = 4;

/// The buffer and the codec contexts that one thread reuses. It allocates nothing until a compressed batch comes.
pub struct Inflater {
    limit_bytes: usize,
    buffer: Vec<u8>,
    deflate: Option<Decompress>,
    zstd: Option<DCtx<'static>>,
}

/// Why a codec did not finish.
enum Stop {
    OutOfRoom,
    Invalid(&'static str),
}

const CUT_SHORT: Stop = Stop::Invalid("it is cut short");
const BAD_MAGIC: Stop = Stop::Invalid("it does not start with the format's magic number");
const BAD_CHECKSUM: Stop = Stop::Invalid("a checksum or a declared size does not match");
const BAD_BLOCK: Stop = Stop::Invalid("a block does not decode");

impl Inflater {
    /// No body may inflate to more than `limit_bytes`.
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, buffer: Vec::new(), deflate: None, zstd: None }
    }

    /// Gives back the memory that a large batch took. Call it when done with a batch's records.
    #[inline]
    pub fn shrink(&mut self) {
        if self.buffer.len() > BUFFER_KEPT_MAX_BYTES {
            self.buffer = Vec::new();
        }
    }

    #[inline]
    pub(super) fn inflate<'a>(&'a mut self, codec: Codec, body: &'a [u8]) -> Result<&'a [u8], FormatError> {
        let mut wanted_bytes = body.len().saturating_mul(2).max(BUFFER_FIRST_BYTES);
        loop {
            let outcome = match codec {
                Codec::None => return Ok(body),
                Codec::Gzip => {
                    let context = self.deflate.get_or_insert_with(|| Decompress::new(false));
                    gzip(context, body, grown(&mut self.buffer, wanted_bytes, self.limit_bytes))
                }
                Codec::Snappy => snappy(body, grown(&mut self.buffer, wanted_bytes, self.limit_bytes)),
                Codec::Lz4 => lz4(body, grown(&mut self.buffer, wanted_bytes, self.limit_bytes)),
                Codec::Zstd => {
                    let context = self.zstd.get_or_insert_with(DCtx::create);
                    zstd(context, body, grown(&mut self.buffer, wanted_bytes, self.limit_bytes))
                }
            };
            match outcome {
                Ok(size_bytes) => return Ok(&self.buffer[..size_bytes]),
                Err(Stop::Invalid(reason)) => return Err(FormatError::Undecodable { codec, reason }),
                Err(Stop::OutOfRoom) if self.buffer.len() >= self.limit_bytes => {
                    return Err(FormatError::InflatesTooFar { limit_bytes: self.limit_bytes });
                }
                Err(Stop::OutOfRoom) => wanted_bytes = self.buffer.len().saturating_mul(BUFFER_GROWTH),
            }
        }
    }
}

fn grown(buffer: &mut Vec<u8>, wanted_bytes: usize, limit_bytes: usize) -> &mut [u8] {
    let size_bytes = wanted_bytes.min(limit_bytes);
    if buffer.len() < size_bytes {
        // The old buffer goes first, so that the two never exceed the limit together.
        drop(std::mem::take(buffer));
        *buffer = vec![0; size_bytes];
    }
    buffer
}

fn take<'a>(input: &mut &'a [u8], size_bytes: usize) -> Result<&'a [u8], Stop> {
    input.split_off(..size_bytes).ok_or(CUT_SHORT)
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], Stop> {
    let (array, rest) = input.split_first_chunk().ok_or(CUT_SHORT)?;
    *input = rest;
    Ok(*array)
}

fn require(holds: bool, otherwise: Stop) -> Result<(), Stop> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

/// Reads gzip members (RFC 1952). The framing is read here because flate2 can reuse a context only for bare deflate.
fn gzip(context: &mut Decompress, mut input: &[u8], out: &mut [u8]) -> Result<usize, Stop> {
    let mut filled_bytes = 0;
    while !input.is_empty() {
        skip_gzip_header(&mut input)?;
        let room = &mut out[filled_bytes..];
        context.reset(false);
        let status = context.decompress(input, room, FlushDecompress::Finish).map_err(|_| BAD_BLOCK)?;
        let member_bytes = context.total_out() as usize;
        if status != Status::StreamEnd {
            return Err(if member_bytes == room.len() { Stop::OutOfRoom } else { CUT_SHORT });
        }
        take(&mut input, context.total_in() as usize)?;
        require(u32::from_le_bytes(take_array(&mut input)?) == crc32(&room[..member_bytes]), BAD_CHECKSUM)?;
        require(u32::from_le_bytes(take_array(&mut input)?) == member_bytes as u32, BAD_CHECKSUM)?;
        filled_bytes += member_bytes;
    }
    Ok(filled_bytes)
}

fn skip_gzip_header(input: &mut &[u8]) -> Result<(), Stop> {
    const HAS_CHECKSUM: u8 = 0x02;
    const HAS_EXTRA: u8 = 0x04;
    const HAS_NAME: u8 = 0x08;
    const HAS_COMMENT: u8 = 0x10;
    const RESERVED: u8 = 0xe0;

    let start = *input;
    let [0x1f, 0x8b, 8, flags, ..] = take_array::<10>(input)? else { return Err(BAD_MAGIC) };
    require(flags & RESERVED == 0, Stop::Invalid("a reserved flag is set"))?;
    if flags & HAS_EXTRA != 0 {
        let extra_bytes = u16::from_le_bytes(take_array(input)?);
        take(input, extra_bytes.into())?;
    }
    for _ in 0..(flags & (HAS_NAME | HAS_COMMENT)).count_ones() {
        let text_bytes = input.iter().position(|&byte| byte == 0).ok_or(CUT_SHORT)?;
        take(input, text_bytes + 1)?;
    }
    if flags & HAS_CHECKSUM != 0 {
        let computed = crc32(&start[..start.len() - input.len()]) as u16;
        require(u16::from_le_bytes(take_array(input)?) == computed, BAD_CHECKSUM)?;
    }
    Ok(())
}

/// Reads the framed blocks that Java writes, or the one bare block that librdkafka does.
fn snappy(mut input: &[u8], out: &mut [u8]) -> Result<usize, Stop> {
    // Some clients write the two versions that follow in the wrong byte order.
    let magic = &XERIAL_HEADER[..8];
    if !input.starts_with(magic) {
        return snappy_block(input, out);
    }
    let mut filled_bytes = 0;
    while !input.is_empty() {
        if input.starts_with(magic) {
            take(&mut input, XERIAL_HEADER.len())?;
        } else {
            let block_bytes = u32::from_be_bytes(take_array(&mut input)?);
            filled_bytes += snappy_block(take(&mut input, block_bytes as usize)?, &mut out[filled_bytes..])?;
        }
    }
    Ok(filled_bytes)
}

fn snappy_block(block: &[u8], out: &mut [u8]) -> Result<usize, Stop> {
    /// At best, three bytes of snappy stand for 64.
    const RATIO_MAX: usize = 22;

    let declared_bytes = snap::raw::decompress_len(block).map_err(|_| BAD_BLOCK)?;
    require(declared_bytes / RATIO_MAX <= block.len(), BAD_BLOCK)?;
    require(declared_bytes <= out.len(), Stop::OutOfRoom)?;
    snap::raw::Decoder::new().decompress(block, out).map_err(|_| BAD_BLOCK)
}

/// Reads one lz4 frame. The framing is read here because lz4_flex allocates the declared block size for each frame.
fn lz4(mut input: &[u8], out: &mut [u8]) -> Result<usize, Stop> {
    const MAGIC: u32 = 0x184d_2204;
    const VERSION_ONE_INDEPENDENT_BLOCKS: u8 = 0x60;
    const HAS_BLOCK_CHECKSUMS: u8 = 0x10;
    const HAS_CONTENT_SIZE: u8 = 0x08;
    const HAS_CONTENT_CHECKSUM: u8 = 0x04;
    const STORED_BLOCK: u32 = 1 << 31;

    let input = &mut input;
    require(u32::from_le_bytes(take_array(input)?) == MAGIC, BAD_MAGIC)?;
    let descriptor = *input;
    let [flags, block_size_code] = take_array(input)?;
    require(
        flags & !(HAS_BLOCK_CHECKSUMS | HAS_CONTENT_SIZE | HAS_CONTENT_CHECKSUM) == VERSION_ONE_INDEPENDENT_BLOCKS,
        Stop::Invalid("Kafka needs a version 1 frame with independent blocks and no dictionary"),
    )?;
    let block_max_bytes = match block_size_code {
        0x40 | 0x50 | 0x60 | 0x70 => 1 << (8 + 2 * (block_size_code >> 4)),
        _ => return Err(Stop::Invalid("its block size is not one that lz4 defines")),
    };
    let content_bytes = if flags & HAS_CONTENT_SIZE == 0 { 0 } else { u64::from_le_bytes(take_array(input)?) };
    let descriptor_hash = XxHash32::oneshot(0, &descriptor[..descriptor.len() - input.len()]);
    require(take_array(input)? == [(descriptor_hash >> 8) as u8], BAD_CHECKSUM)?;

    let mut filled_bytes = 0;
    while let word @ 1.. = u32::from_le_bytes(take_array(input)?) {
        let block = take(input, (word & !STORED_BLOCK) as usize)?;
        require(block.len() <= block_max_bytes, BAD_BLOCK)?;
        if flags & HAS_BLOCK_CHECKSUMS != 0 {
            require(u32::from_le_bytes(take_array(input)?) == XxHash32::oneshot(0, block), BAD_CHECKSUM)?;
        }
        let room = &mut out[filled_bytes..];
        filled_bytes += if word & STORED_BLOCK == 0 {
            lz4_block(block, room, block_max_bytes)?
        } else {
            room.get_mut(..block.len()).ok_or(Stop::OutOfRoom)?.copy_from_slice(block);
            block.len()
        };
    }
    if flags & HAS_CONTENT_CHECKSUM != 0 {
        require(u32::from_le_bytes(take_array(input)?) == XxHash32::oneshot(0, &out[..filled_bytes]), BAD_CHECKSUM)?;
    }
    // The reference library takes a content size of zero to mean that it is unknown.
    require(content_bytes == 0 || content_bytes == filled_bytes as u64, BAD_CHECKSUM)?;
    require(input.is_empty(), Stop::Invalid("bytes follow the end of its frame"))?;
    Ok(filled_bytes)
}

fn lz4_block(block: &[u8], out: &mut [u8], block_max_bytes: usize) -> Result<usize, Stop> {
    let room_bytes = out.len().min(block_max_bytes);
    lz4_flex::block::decompress_into(block, &mut out[..room_bytes]).map_err(|error| match error {
        lz4_flex::block::DecompressError::OutputTooSmall { .. } if room_bytes < block_max_bytes => Stop::OutOfRoom,
        _ => BAD_BLOCK,
    })
}

/// Reads zstd frames, each in one call: then the output serves as the window, and zstd allocates none.
fn zstd(context: &mut DCtx<'static>, mut input: &[u8], out: &mut [u8]) -> Result<usize, Stop> {
    /// `ZSTD_error_dstSize_tooSmall`, which the library returns negated.
    const DESTINATION_TOO_SMALL: usize = 70usize.wrapping_neg();
    const SINGLE_SEGMENT: u8 = 0x20;
    /// Stands for 128 MiB, the largest window that a consumer's streaming decoder accepts.
    const WINDOW_CODE_MAX: u8 = 17 << 3;

    let stop = |code| match code {
        DESTINATION_TOO_SMALL => Stop::OutOfRoom,
        _ => Stop::Invalid(zstd_safe::get_error_name(code)),
    };
    let mut filled_bytes = 0;
    while !input.is_empty() {
        match *input {
            [0x28, 0xb5, 0x2f, 0xfd, descriptor, window_code, ..] => require(
                descriptor & SINGLE_SEGMENT != 0 || window_code <= WINDOW_CODE_MAX,
                Stop::Invalid("its window is over 128 MiB, which consumers refuse"),
            )?,
            // A skippable frame.
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {}
            _ => return Err(BAD_MAGIC),
        }
        let frame_bytes = zstd_safe::find_frame_compressed_size(input).map_err(stop)?;
        filled_bytes += context.decompress(&mut out[filled_bytes..], take(&mut input, frame_bytes)?).map_err(stop)?;
    }
    Ok(filled_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_buffer_is_kept_after_an_ordinary_batch_and_given_back_after_a_large_one() {
        let kept_after = |plain_bytes| {
            let mut inflater = Inflater::new(2 * BUFFER_KEPT_MAX_BYTES);
            let body = zstd::bulk::compress(&vec![0; plain_bytes], 1).unwrap();
            assert_eq!(inflater.inflate(Codec::Zstd, &body).unwrap().len(), plain_bytes);
            assert!(inflater.buffer.capacity() <= inflater.limit_bytes);
            inflater.shrink();
            inflater.buffer.capacity()
        };
        assert_eq!(kept_after(1000), BUFFER_FIRST_BYTES);
        assert_eq!(kept_after(BUFFER_KEPT_MAX_BYTES + 1), 0);
    }
}
