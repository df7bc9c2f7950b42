//! Work that reaches the disk, and what it does to the latency of steady producers on another topic.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::connection::connect;
use crate::measure::{Meter, Tally, percentiles};
use crate::paced::{Acknowledgement, Producers};
use crate::produce::{self, Shape};
use crate::replay::Limit;
use crate::topic::Topic;
use crate::{MIB, Result, fetch, threads};

const MAX_SEGMENT_BYTES: u64 = 128 * MIB;
/// The least that Apache allows.
const MIN_SEGMENT_BYTES: u64 = MIB;
const MIN_SEGMENTS: u64 = 4;
/// A pass of retention that began under the old limit is over by then.
const LAST_DELETION: Duration = Duration::from_secs(1);
/// The first and the last part of a run are each this share of it.
const ENDS_SHARE: f64 = 0.2;
/// The steady producers each write about 50 times a second. Apache takes a connection's requests one
/// at a time, so a faster one would queue where a real producer would batch.
const PROBE: Shape = Shape::new(4, 4, 1, 1, 1024);
const PROBE_BYTES_PER_S: f64 = 200.0 * 1024.0;
const WRITERS: Shape = Shape::new(48, 48, 1, 15, 1024);
const WRITERS_BYTES_PER_S: f64 = 40.0 * MIB as f64;
const BACKLOG_READERS: usize = 4;

/// Runs `work` beside producers of `shape` on a timetable, whose records are then counted.
fn beside_producers<T>(
    broker: SocketAddr,
    shape: Shape,
    bytes_per_s: f64,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<Acknowledgement>)> {
    Topic::temporary(broker, shape.partitions, |topic| {
        let producers = Producers::connect(broker, topic, shape, bytes_per_s)?;
        let ((written, acknowledgements), outcome) = threads::beside(
            |stop| producers.run(Duration::MAX, stop),
            |_| {
                std::thread::sleep(producers.timetable.start.saturating_duration_since(Instant::now()));
                work()
            },
        )?;
        fetch::read_back(broker, topic, 1)?.expect_records(written.records + topic.partitions as u64)?;
        Ok((outcome, acknowledgements))
    })
}

/// Floods a topic that keeps `retained_bytes`. What is left and what was deleted must add up to what was written.
pub fn flood_with_retention(
    broker: SocketAddr,
    topic: &Topic,
    shape: Shape,
    retained_bytes: u64,
    limit: Limit,
    meter: Meter,
) -> Result<Value> {
    let (socket, partition_bytes) = (connect(broker)?, retained_bytes / topic.partitions as u64);
    topic.set(
        &socket,
        "segment.bytes",
        (partition_bytes / MIN_SEGMENTS).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES),
    )?;
    topic.set(&socket, "retention.bytes", partition_bytes)?;
    let flood = || produce::flood(broker, topic, shape, Limit { bytes: u64::MAX, ..limit }, meter);
    let (measured, acknowledgements) = beside_producers(broker, PROBE, PROBE_BYTES_PER_S, flood)?;

    // A broker closes a connection that has been idle for ten minutes.
    topic.set(&connect(broker)?, "retention.bytes", -1)?;
    std::thread::sleep(LAST_DELETION);
    let starts = topic.start_offsets(broker)?;
    let (deleted, written) = (starts.iter().sum::<i64>() as u64, measured.tally.records + topic.partitions as u64);
    fetch::read_from(broker, topic, shape.connections, &starts)?.expect_records(written.saturating_sub(deleted))?;

    let between = |from: f64, to: f64| {
        let span = limit.duration.mul_f64(from)..limit.duration.mul_f64(to);
        percentiles(acknowledgements.iter().filter(|it| span.contains(&it.due)).map(|it| it.answered_after))
    };
    let mut report = measured.to_json();
    report["deleted_share"] = (deleted as f64 / written as f64).into();
    report["first"] = between(0.0, ENDS_SHARE);
    report["last"] = between(1.0 - ENDS_SHARE, 1.0);
    Ok(report)
}

/// Reads `backlog` once from start to end.
pub fn drain(broker: SocketAddr, backlog: &Topic, scale: u16, meter: Meter) -> Result<Value> {
    let (writers, bytes_per_s) = (WRITERS.times(scale), WRITERS_BYTES_PER_S * f64::from(scale));
    let read = || -> Result<Tally> { Ok(fetch::read_back(broker, backlog, BACKLOG_READERS * writers.scale)?.tally) };
    let (measured, acknowledgements) = beside_producers(broker, writers, bytes_per_s, || meter.measure(read))?;
    let mut report = measured.to_json();
    report["acknowledged"] = percentiles(acknowledgements.iter().map(|it| it.answered_after));
    Ok(report)
}
