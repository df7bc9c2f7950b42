//! A consumer at the tail of its partitions, in a fetch session, with the Java consumer's defaults.

use std::collections::HashMap;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use serde_json::{Value, json};

use crate::connection::{check, connect, frame, receive};
use crate::measure::{Meter, Tally};
use crate::skim::Skimmer;
use crate::topic::Topic;
use crate::{Result, batch, fetch, produce};

const MAX_WAIT_MS: i32 = 500;
const CLOSING_EPOCH: i32 = -1;
const VALUE_BYTES: usize = 100;

pub struct Consumer<'a> {
    topic: &'a Topic,
    socket: TcpStream,
    skimmer: Skimmer,
    session_id: i32,
    epoch: i32,
    pub next_offsets: HashMap<i32, i64>,
    /// The next offsets that the session has not been told.
    moved: Vec<(i32, i64)>,
    pub tally: Tally,
}

impl<'a> Consumer<'a> {
    /// Opens a session just past the one record that each partition of a new topic holds.
    pub fn open(leader: SocketAddr, topic: &'a Topic, partitions: &[i32]) -> Result<Self> {
        let moved = Vec::from_iter(partitions.iter().map(|&partition| (partition, 1)));
        let mut consumer = Self {
            topic,
            socket: connect(leader)?,
            skimmer: Skimmer::new(),
            session_id: 0,
            epoch: 0,
            next_offsets: moved.iter().copied().collect(),
            moved,
            tally: Tally::default(),
        };
        consumer.send(0)?;
        consumer.receive()?;
        if consumer.session_id == 0 {
            return Err("the broker gave no fetch session".into());
        }
        Ok(consumer)
    }

    pub fn ask(&mut self) -> Result<()> {
        self.send(MAX_WAIT_MS)
    }

    fn send(&mut self, max_wait_ms: i32) -> Result<()> {
        let request = self.request().with_max_wait_ms(max_wait_ms).with_min_bytes(1);
        self.moved.clear();
        self.epoch += 1;
        Ok(self.socket.write_all(&frame(&request)?)?)
    }

    fn request(&self) -> FetchRequest {
        fetch::request(self.topic, &self.moved).with_session_id(self.session_id).with_session_epoch(self.epoch)
    }

    /// The offsets that arrived for each partition. Fails on a gap or a repeat.
    pub fn receive(&mut self) -> Result<Vec<(i32, Range<i64>)>> {
        let reply = fetch::read_reply(self.skimmer.next_frame(&mut &self.socket)?, &mut self.tally)?;
        self.session_id = reply.session_id;
        let arrived = Vec::from_iter(reply.parts.into_iter().filter_map(|part| Some((part.partition, part.offsets?))));
        for (partition, offsets) in &arrived {
            if self.next_offsets.insert(*partition, offsets.end) != Some(offsets.start) {
                return Err(format!("partition {partition} went on at offset {}, out of turn", offsets.start).into());
            }
            self.moved.push((*partition, offsets.end));
        }
        Ok(arrived)
    }

    /// A broker keeps few sessions, and an abandoned one for minutes.
    pub fn close(mut self) -> Result<Tally> {
        self.moved.clear();
        self.socket.write_all(&frame(&self.request().with_session_epoch(CLOSING_EPOCH))?)?;
        self.skimmer.next_frame(&mut &self.socket)?.finish()?;
        Ok(self.tally)
    }
}

/// Writes one record at a time to one partition: first to a waiting fetch whose session holds them all, then alone.
pub fn one_active_partition(broker: SocketAddr, topic: &Topic, duration: Duration, meter: Meter) -> Result<Value> {
    let leader = topic.leaders(broker)?.swap_remove(0);
    let mut consumer = Consumer::open(leader.address, topic, &leader.partitions)?;
    let request = frame(&produce::request(topic, &leader.partitions[..1], &batch::build(1, VALUE_BYTES)))?;
    let socket = connect(leader.address)?;
    let write = || {
        (&socket).write_all(&request)?;
        produce::answers(&receive::<ProduceRequest>(&socket)?, 1)?.try_for_each(|it| check("Produce", it.error_code))
    };
    let repeat = |step: &mut dyn FnMut() -> Result<()>| {
        meter.measure(|| {
            let (started, mut requests) = (Instant::now(), 0);
            while started.elapsed() < duration {
                step()?;
                requests += 1;
            }
            Ok(Tally { requests, records: requests, bytes: 0 })
        })
    };

    let fetched = repeat(&mut || {
        consumer.ask()?;
        write()?;
        while consumer.receive()?.is_empty() {
            consumer.ask()?;
        }
        Ok(())
    })?;
    consumer.close()?;
    let alone = repeat(&mut || write())?;
    let written = fetched.tally.records + alone.tally.records;
    fetch::read_back(broker, topic, 1)?.expect_records(written + topic.partitions as u64)?;
    Ok(json!({ "with_fetch": fetched.to_json(), "alone": alone.to_json() }))
}
