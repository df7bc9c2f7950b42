//! Compresses a batch's body, in the framing that every Kafka client reads.

use std::io::{self, Write};

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use super::{Codec, HEADER_BYTES};

/// Starts Java's framing of snappy: a magic string, a version and the oldest compatible version.
pub const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_BLOCK_BYTES: usize = 32 * 1024;
/// The window of zstd's default level. The highest levels would otherwise take hundreds of MiB for a large body.
const ZSTD_WINDOW_LOG: u32 = 21;

/// Room for a header, followed by `body` compressed; `None` as soon as that outgrows `limit_bytes`.
///
/// Snappy and lz4 have one level each, and ignore `level`.
pub fn unsealed_batch(codec: Codec, level: Option<i32>, body: &[u8], limit_bytes: usize) -> Option<Vec<u8>> {
    let mut out = Limited { bytes: vec![0; HEADER_BYTES], limit_bytes };
    let written = match codec {
        Codec::None => out.write_all(body),
        Codec::Gzip => gzip(body, level, &mut out),
        Codec::Snappy => snappy(body, &mut out),
        Codec::Lz4 => lz4(body, &mut out),
        Codec::Zstd => zstd(body, level, &mut out),
    };
    written.ok().map(|()| out.bytes)
}

struct Limited {
    bytes: Vec<u8>,
    limit_bytes: usize,
}

impl Write for Limited {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + data.len() > self.limit_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn gzip(body: &[u8], level: Option<i32>, out: &mut Limited) -> io::Result<()> {
    // Apache spells the default level -1.
    let level = level.and_then(|level| u32::try_from(level).ok());
    let level = level.map(|level| flate2::Compression::new(level.min(flate2::Compression::best().level())));
    let mut encoder = flate2::write::GzEncoder::new(out, level.unwrap_or_default());
    encoder.write_all(body)?;
    encoder.try_finish()
}

fn snappy(body: &[u8], out: &mut Limited) -> io::Result<()> {
    let mut encoder = snap::raw::Encoder::new();
    let mut block = vec![0; snap::raw::max_compress_len(body.len().min(XERIAL_BLOCK_BYTES))];
    out.write_all(XERIAL_HEADER)?;
    for chunk in body.chunks(XERIAL_BLOCK_BYTES) {
        let size_bytes = encoder.compress(chunk, &mut block)?;
        out.write_all(&(size_bytes as u32).to_be_bytes())?;
        out.write_all(&block[..size_bytes])?;
    }
    Ok(())
}

fn lz4(body: &[u8], out: &mut Limited) -> io::Result<()> {
    let frame = FrameInfo::new().block_size(BlockSize::Max64KB).block_mode(BlockMode::Independent);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(body)?;
    Ok(encoder.try_finish()?)
}

fn zstd(body: &[u8], level: Option<i32>, out: &mut Limited) -> io::Result<()> {
    let mut encoder = zstd::Encoder::new(out, level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL))?;
    encoder.window_log(ZSTD_WINDOW_LOG)?;
    encoder.set_pledged_src_size(Some(body.len() as u64))?;
    encoder.write_all(body)?;
    encoder.do_finish()
}
