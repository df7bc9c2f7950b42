//! Producers that write on a timetable, however late the answers are.
//!
//! Every latency counts from when the write was due, so a stall shows in each write that it held up.
//!
//! The timetable visits the partitions in turn with one batch each, and a partition is written by one
//! connection only. A batch's offset therefore tells a consumer when it was due.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroU64;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ProduceRequest;

use crate::connection::{check, connect, frame, receive};
use crate::measure::Tally;
use crate::produce::{self, Shape};
use crate::threads::{self, Stop};
use crate::topic::Topic;
use crate::{Result, batch};

/// A connection stops sending with this many unanswered. The wait still counts against the broker.
const MAX_IN_FLIGHT: usize = 1 << 14;
/// Time for the threads to start before the first write is due.
const LEAD_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Timetable {
    pub start: Instant,
    interval: Duration,
    shape: Shape,
}

impl Timetable {
    /// When a partition's batch number `turn` is due.
    fn due(&self, partition: i32, turn: i64) -> Instant {
        self.start + self.interval.mul_f64((turn * i64::from(self.shape.partitions) + i64::from(partition)) as f64)
    }

    /// When each batch in `offsets` was due. Offset 0 holds the record that the topic began with.
    pub fn due_at(&self, partition: i32, offsets: std::ops::Range<i64>) -> impl Iterator<Item = Instant> {
        let records = i64::from(self.shape.records_per_batch);
        ((offsets.start - 1) / records..(offsets.end - 1) / records).map(move |turn| self.due(partition, turn))
    }
}

pub struct Acknowledgement {
    /// Since the timetable's start.
    pub due: Duration,
    /// How late the client itself was in beginning to send.
    pub sent_after: Duration,
    pub answered_after: Duration,
}

pub struct Producers {
    pub timetable: Timetable,
    batch_bytes: usize,
    connections: Vec<Connection>,
}

struct Connection {
    socket: TcpStream,
    /// A request for each of its partitions, in ascending order.
    frames: Vec<(i32, Vec<u8>)>,
}

impl Producers {
    /// The timetable starts almost at once.
    pub fn connect(broker: SocketAddr, topic: &Topic, shape: Shape, bytes_per_s: f64) -> Result<Self> {
        let (batch, mut connections) = (batch::build(shape.records_per_batch, shape.value_bytes), Vec::new());
        for (address, partitions) in topic.dealt_out(broker, shape.connections)? {
            let frames =
                partitions.iter().map(|&index| Ok((index, frame(&produce::request(topic, &[index], &batch))?)));
            connections.push(Connection { socket: connect(address)?, frames: frames.collect::<Result<_>>()? });
        }
        let interval = Duration::try_from_secs_f64(batch.len() as f64 / bytes_per_s)
            .map_err(|_| format!("cannot write at {bytes_per_s} bytes a second"))?;
        let timetable = Timetable { start: Instant::now() + LEAD_TIME, interval, shape };
        Ok(Self { timetable, batch_bytes: batch.len(), connections })
    }

    /// Sends all that is due within `duration`, unless told to stop, and waits for the answers.
    pub fn run(&self, duration: Duration, stop: &Stop) -> Result<(Tally, Vec<Acknowledgement>)> {
        let each = threads::each(&self.connections, |connection| self.drive(connection, duration, stop))?;
        let acknowledgements = Vec::from_iter(each.into_iter().flatten());
        let requests = acknowledgements.len() as u64;
        let records = requests * self.timetable.shape.records_per_batch as u64;
        Ok((Tally { requests, records, bytes: requests * self.batch_bytes as u64 }, acknowledgements))
    }

    fn drive(&self, connection: &Connection, duration: Duration, stop: &Stop) -> Result<Vec<Acknowledgement>> {
        let (Connection { socket, frames }, start) = (connection, self.timetable.start);
        let (unanswered, awaited) = sync_channel::<(Instant, Duration)>(MAX_IN_FLIGHT);
        // The kernel would otherwise wake this thread up to 50 µs late.
        rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN))?;
        std::thread::scope(|scope| {
            let reader = scope.spawn(move || {
                let acknowledge = |(due, sent_after): (Instant, Duration)| {
                    produce::answers(&receive::<ProduceRequest>(socket)?, 1)?
                        .try_for_each(|answer| check("Produce", answer.error_code))?;
                    Ok(Acknowledgement { due: due - start, sent_after, answered_after: due.elapsed() })
                };
                awaited.into_iter().map(acknowledge).collect()
            });
            for (turn, (partition, frame)) in (0..).flat_map(|turn| frames.iter().map(move |each| (turn, each))) {
                let due = self.timetable.due(*partition, turn);
                if due - start >= duration || stop.is_raised() {
                    break;
                }
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                let sent_after = due.elapsed();
                (&*socket).write_all(frame)?;
                if unanswered.send((due, sent_after)).is_err() {
                    break;
                }
            }
            drop(unanswered);
            threads::join(reader)
        })
    }
}
