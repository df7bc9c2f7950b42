//! Times the compaction of one partition, and what it does to a producer's latency meanwhile.
//!
//! The log is written under the `delete` policy and then switched to `compact`, so that the cleaner
//! starts at a known moment. A cleaner works from old to new, so it is done when the last superseded
//! record is gone; counting the survivors afterwards confirms that.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde_json::{Value, json};

use crate::connection::{PATIENCE, call, check, connect};
use crate::measure::percentiles;
use crate::threads::Stop;
use crate::topic::{FIRST_KEY, Topic};
use crate::{Result, batch, fetch, produce, threads};

const VALUE_BYTES: usize = 1024;
const RECORDS_PER_BATCH: u64 = 120;
/// Keys are drawn at random, so about one record in this many survives, scattered through the log.
const RECORDS_PER_KEY: u64 = 4;
const SEGMENT_BYTES: u64 = 128 << 20;
/// The last record is dated ahead by twice this, which rolls the segment: the active one is never cleaned.
const SEGMENT_MS: i64 = 600_000;

const UNDISTURBED_FOR: Duration = Duration::from_secs(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub fn run(broker: SocketAddr, log: &Topic, probed: &Topic, log_bytes: u64) -> Result<Value> {
    let socket = connect(broker)?;
    log.set(&socket, "segment.bytes", SEGMENT_BYTES)?;
    log.set(&socket, "segment.ms", SEGMENT_MS)?;
    log.set(&socket, "min.cleanable.dirty.ratio", 0.01)?;
    let (last_superseded, survivors) = fill(&socket, log, log_bytes)?;
    rustix::fs::sync();

    let (_, p99_before) = probe_during(broker, probed, || {
        std::thread::sleep(UNDISTURBED_FOR);
        Ok(())
    })?;
    let (elapsed, p99_during) = probe_during(broker, probed, || {
        let deadline = Instant::now() + PATIENCE;
        log.set(&socket, "cleanup.policy", "compact")?;
        while fetch::holds(&socket, log, last_superseded)? {
            if Instant::now() > deadline {
                return Err(format!("the log was not compacted within {PATIENCE:?}").into());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    })?;

    fetch::read_back(broker, log, 1)?.expect_records(survivors)?;
    Ok(json!({
        "seconds": elapsed.as_secs_f64(),
        "p99_before_ms": p99_before,
        "p99_during_ms": p99_during,
    }))
}

/// Returns the offset of the last record that compaction must remove, and how many it must leave.
fn fill(socket: &TcpStream, log: &Topic, log_bytes: u64) -> Result<(i64, u64)> {
    let batches = log_bytes.div_ceil(RECORDS_PER_BATCH * VALUE_BYTES as u64);
    let key_space = batches * RECORDS_PER_BATCH / RECORDS_PER_KEY;
    let (mut random, mut written) = (fastrand::Rng::with_seed(0), HashSet::from([FIRST_KEY]));
    let mut append = |keys: Vec<u64>, timestamp_ms| {
        written.extend(keys.iter().copied());
        write(socket, log, &batch::build_with(keys.into_iter().map(Some), VALUE_BYTES, timestamp_ms))
    };

    let now_ms = batch::now_ms();
    for _ in 0..batches {
        append(Vec::from_iter((0..RECORDS_PER_BATCH).map(|_| random.u64(..key_space))), now_ms)?;
    }
    let last_superseded = append(vec![key_space], now_ms)?;
    append(vec![key_space], now_ms)?;
    append(vec![key_space + 1], now_ms + 2 * SEGMENT_MS)?;
    Ok((last_superseded, written.len() as u64))
}

/// Runs `work` beside a steady producer. Returns how long it took, and the producer's p99 latency.
fn probe_during(broker: SocketAddr, probed: &Topic, work: impl FnOnce() -> Result<()>) -> Result<(Duration, Value)> {
    let (socket, started) = (connect(broker)?, Instant::now());
    let (latencies, elapsed) =
        threads::beside(|stop| probe(&socket, probed, stop), |_| work().map(|()| started.elapsed()))?;
    Ok((elapsed, percentiles(latencies)["p99_ms"].take()))
}

/// A late write is timed from when it was due, so a stall counts for every write that it held up.
fn probe(socket: &TcpStream, probed: &Topic, stop: &Stop) -> Result<Vec<Duration>> {
    let batch = batch::build(1, VALUE_BYTES);
    let (mut latencies, mut due) = (Vec::new(), Instant::now());
    while latencies.is_empty() || !stop.is_raised() {
        if let Some(early) = due.checked_duration_since(Instant::now()) {
            std::thread::sleep(early);
            due = Instant::now();
        }
        write(socket, probed, &batch)?;
        latencies.push(due.elapsed());
        due += PROBE_INTERVAL;
    }
    Ok(latencies)
}

/// Appends to partition 0, and returns the offset given.
fn write(socket: &TcpStream, topic: &Topic, batch: &Bytes) -> Result<i64> {
    let response = call(socket, &produce::request(topic, &[0], batch))?;
    let answer = produce::answers(&response, 1)?.next().ok_or("Produce was not answered")?;
    check("Produce", answer.error_code).map(|()| answer.base_offset)
}
