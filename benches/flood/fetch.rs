//! Reading a topic back, and the fetch flood, which replays the requests of that reading.
//!
//! Only batch headers are looked at: copying and checking payloads would make the client the limit.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::Instant;

use bytes::Buf;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use crate::batch::{ATTRIBUTES_AT, CONTROL, HEADER_BYTES, LAST_OFFSET_DELTA_AT, PREFIX_BYTES, RECORD_COUNT_AT};
use crate::connection::{Call, check, connect, frame};
use crate::measure::{Measurement, Meter, Tally};
use crate::replay::{IN_FLIGHT, Limit, Receiver, Stream, replay};
use crate::skim::{Frame, Skimmer};
use crate::topic::Topic;
use crate::{Result, threads, tls};

const PARTITION_MAX_BYTES: i32 = 1 << 20;
/// The Java consumer's default.
const REPLY_MAX_BYTES: i32 = 50 << 20;

/// `read_reply` follows this version's layout.
impl Call for FetchRequest {
    const VERSION: i16 = 12;
}

type Frames = Vec<Vec<u8>>;

pub struct Log {
    /// Its records are counted without transactions' markers.
    pub tally: Tally,
    /// For each reader, its broker and the requests that took its partitions from start to end.
    requests: Vec<(SocketAddr, Frames)>,
}

impl Log {
    pub fn expect_records(&self, expected: u64) -> Result<()> {
        match self.tally.records {
            found if found == expected => Ok(()),
            found => Err(format!("the topic should hold {expected} records, but {found} were read back").into()),
        }
    }
}

pub struct Reply {
    pub session_id: i32,
    pub parts: Vec<Part>,
}

/// One partition's part of a reply.
pub struct Part {
    pub partition: i32,
    high_watermark: i64,
    /// The offsets of its whole batches, from first to last. `None` when there is no whole batch.
    pub offsets: Option<Range<i64>>,
}

/// Reads every partition from offset 0 to its high watermark, dealt out among `readers` for each leader.
pub fn read_back(broker: SocketAddr, topic: &Topic, readers: usize) -> Result<Log> {
    read_from(broker, topic, readers, &vec![0; topic.partitions as usize])
}

/// The same, from each partition's offset in `starts`. The readers work at the same time.
pub fn read_from(broker: SocketAddr, topic: &Topic, readers: usize, starts: &[i64]) -> Result<Log> {
    let read = threads::each(topic.dealt_out(broker, readers)?, |(leader, partitions)| {
        let (unread, mut tally) = (partitions.iter().map(|&index| (index, starts[index as usize])), Tally::default());
        let requests = read_to_end(leader, topic, unread.collect(), &mut tally)?;
        Ok((tally, (leader, requests)))
    })?;
    let (tallies, requests): (Vec<_>, _) = read.into_iter().unzip();
    Ok(Log { tally: tallies.into_iter().sum(), requests })
}

/// Returns the requests that it took.
fn read_to_end(leader: SocketAddr, topic: &Topic, mut unread: Vec<(i32, i64)>, tally: &mut Tally) -> Result<Frames> {
    let (mut socket, mut skimmer, mut requests) = (connect(leader)?, Skimmer::new(), Vec::new());
    while !unread.is_empty() {
        let request = frame(&request(topic, &unread))?;
        socket.write_all(&request)?;
        requests.push(request);
        let before = unread.clone();
        for part in read_reply(skimmer.next_frame(&mut &socket)?, tally)?.parts {
            advance(&mut unread, part)?;
        }
        if unread == before {
            return Err("a Fetch from below the high watermark returned no records".into());
        }
    }
    Ok(requests)
}

/// Moves a partition's next offset past `part`, and drops the partition once it is read to the end.
fn advance(unread: &mut Vec<(i32, i64)>, part: Part) -> Result<()> {
    let position = unread.iter().position(|&(partition, _)| partition == part.partition);
    let position = position.ok_or("a Fetch was answered for a partition that it did not name")?;
    let next_offset = &mut unread[position].1;
    if let Some(offsets) = part.offsets {
        if offsets.start < *next_offset {
            return Err(format!("a Fetch from offset {next_offset} began at {}", offsets.start).into());
        }
        *next_offset = offsets.end;
    }
    if *next_offset >= part.high_watermark {
        unread.remove(position);
    }
    Ok(())
}

/// Whether partition 0 still has the batch that began at `offset`.
pub fn holds(mut socket: &TcpStream, topic: &Topic, offset: i64) -> Result<bool> {
    socket.write_all(&frame(&request(topic, &[(0, offset)]))?)?;
    let parts = read_reply(Skimmer::new().next_frame(&mut socket)?, &mut Tally::default())?.parts;
    Ok(!parts.iter().flat_map(|part| &part.offsets).any(|offsets| offsets.start > offset))
}

pub fn flood(log: &Log, limit: Limit, meter: Meter) -> Result<Measurement> {
    let streams = log.requests.iter().map(|(leader, frames)| Stream::open(*leader, frames, 0, Skimmer::new()));
    replay(streams.collect::<Result<_>>()?, limit, meter)
}

/// Each connection has a thread, because what rustls has buffered does not show in a poll.
pub fn flood_over_tls(log: &Log, listener: &tls::Listener, limit: Limit, meter: Meter) -> Result<Measurement> {
    let readers = log.requests.iter().map(|(_, frames)| Ok((listener.connect()?, frames.iter().cycle())));
    let readers = readers.collect::<Result<Vec<_>>>()?;
    meter.measure(|| {
        let started = Instant::now();
        let tallies = threads::each(readers, |(mut session, mut frames)| {
            let (mut skimmer, mut tally, mut in_flight) = (Skimmer::new(), Tally::default(), 0);
            loop {
                let admitted = if started.elapsed() < limit.duration { IN_FLIGHT - in_flight } else { 0 };
                frames.by_ref().take(admitted).try_for_each(|frame| session.send(frame))?;
                let Some(still_in_flight) = (in_flight + admitted).checked_sub(1) else { return Ok(tally) };
                read_reply(skimmer.next_frame(&mut session)?, &mut tally)?;
                in_flight = still_in_flight;
            }
        })?;
        Ok(tallies.into_iter().sum())
    })
}

/// Blocks for one whole reply. That never idles the broker, which still has this one to send.
impl Receiver for Skimmer {
    fn receive(&mut self, mut socket: &TcpStream, tally: &mut Tally) -> Result<()> {
        read_reply(self.next_frame(&mut socket)?, tally).map(drop)
    }
}

pub fn request(topic: &Topic, next_offsets: &[(i32, i64)]) -> FetchRequest {
    let partitions = next_offsets.iter().map(|&(partition, offset)| {
        FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(PARTITION_MAX_BYTES)
    });
    let topic = FetchTopic::default().with_topic(topic.wire_name()).with_partitions(partitions.collect());
    let topics = Vec::from_iter((!next_offsets.is_empty()).then_some(topic));
    FetchRequest::default().with_max_bytes(REPLY_MAX_BYTES).with_topics(topics)
}

pub fn read_reply(mut frame: Frame, tally: &mut Tally) -> Result<Reply> {
    frame.skip(4)?; // Correlation id.
    frame.skip_tagged_fields()?;
    frame.skip(4)?; // Throttle time.
    check("Fetch", i16::from_be_bytes(frame.take()?))?;
    let session_id = i32::from_be_bytes(frame.take()?);
    let mut parts = Vec::new();
    for _ in 0..frame.length()? {
        let name_bytes = frame.length()?;
        frame.skip(name_bytes)?;
        for _ in 0..frame.length()? {
            let partition = i32::from_be_bytes(frame.take()?);
            check("Fetch", i16::from_be_bytes(frame.take()?))?;
            let high_watermark = i64::from_be_bytes(frame.take()?);
            frame.skip(8 + 8)?; // Last stable offset and log start offset.
            for _aborted_transaction in 0..frame.length()? {
                frame.skip(8 + 8)?;
                frame.skip_tagged_fields()?;
            }
            frame.skip(4)?; // Preferred replica.
            parts.push(Part { partition, high_watermark, offsets: read_batches(&mut frame, tally)? });
            frame.skip_tagged_fields()?;
        }
        frame.skip_tagged_fields()?;
    }
    frame.finish()?;
    tally.requests += 1;
    Ok(Reply { session_id, parts })
}

/// A batch cut off by the size limit is of no use to a consumer, so it counts for nothing.
fn read_batches(frame: &mut Frame, tally: &mut Tally) -> Result<Option<Range<i64>>> {
    let mut left_bytes = frame.length()?;
    let mut offsets: Option<Range<i64>> = None;
    while left_bytes >= HEADER_BYTES {
        let header = frame.take::<HEADER_BYTES>()?;
        left_bytes -= HEADER_BYTES;
        let mut prefix = &header[..PREFIX_BYTES];
        let (base_offset, batch_bytes) = (prefix.get_i64(), PREFIX_BYTES + prefix.get_u32() as usize);
        let last_offset_delta = (&header[LAST_OFFSET_DELTA_AT..]).get_u32();
        let is_marker = (&header[ATTRIBUTES_AT..]).get_i16() & CONTROL != 0;
        let records = if is_marker { 0 } else { (&header[RECORD_COUNT_AT..]).get_u32() };
        let body_bytes = batch_bytes.checked_sub(HEADER_BYTES).ok_or("a batch is shorter than its header")?;
        if body_bytes > left_bytes {
            break;
        }
        frame.skip(body_bytes)?;
        left_bytes -= body_bytes;

        let offsets = offsets.get_or_insert(base_offset..base_offset);
        if base_offset < offsets.end {
            return Err(
                format!("the batch at offset {base_offset} overlaps the one that ends at {}", offsets.end).into()
            );
        }
        offsets.end = base_offset.saturating_add(i64::from(last_offset_delta) + 1);
        tally.records += u64::from(records);
        tally.bytes += batch_bytes as u64;
    }
    frame.skip(left_bytes)?;
    Ok(offsets)
}
