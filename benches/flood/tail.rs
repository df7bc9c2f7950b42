//! Producers with groups of consumers at the tail. The clock stops when every group has every record.
//!
//! A group's consumers divide the partitions between them and commit their offsets, but do not join:
//! a settled group costs a broker only a heartbeat every few seconds.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::Value;

use crate::connection::PATIENCE;
use crate::consumer::Consumer;
use crate::group::Committer;
use crate::measure::{Meter, Tally, percentiles};
use crate::paced::{Producers, Timetable};
use crate::produce::{Requests, Shape};
use crate::replay::{Limit, drive};
use crate::threads::{self, Stop};
use crate::topic::Topic;
use crate::{MIB, Result};

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Args)]
pub struct Options {
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    groups: u8,
    /// In each group, for each leader. `--scale` multiplies it.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    consumers: u8,
    /// Write one batch per request at this rate instead of flooding, and time each until a consumer has it.
    #[arg(long)]
    mib_per_s: Option<f64>,
}

struct Member<'a> {
    consumer: Consumer<'a>,
    committer: Committer<'a>,
}

impl Options {
    pub fn run(&self, broker: SocketAddr, topic: &Topic, shape: Shape, limit: Limit, meter: Meter) -> Result<Value> {
        let mut members = Vec::new();
        for group in 0..self.groups {
            for (leader, partitions) in topic.dealt_out(broker, usize::from(self.consumers) * shape.scale)? {
                let committer = Committer::find(broker, format!("flood-tail-{group}"), topic)?;
                members.push(Member { consumer: Consumer::open(leader, topic, &partitions)?, committer });
            }
        }
        let Some(mib_per_s) = self.mib_per_s else {
            let requests = Requests::new(broker, topic, shape)?;
            let streams = requests.streams()?;
            return self.follow(members, None, meter, |_| drive(streams, limit));
        };
        let (producers, mut acknowledged) = (Producers::connect(broker, topic, shape, mib_per_s * MIB as f64)?, vec![]);
        let mut report = self.follow(members, Some(&producers.timetable), meter, |stop| {
            let tally;
            (tally, acknowledged) = producers.run(limit.duration, stop)?;
            Ok(tally)
        })?;
        report["sent"] = percentiles(acknowledged.iter().map(|it| it.sent_after));
        report["acknowledged"] = percentiles(acknowledged.iter().map(|it| it.answered_after));
        Ok(report)
    }

    fn follow(
        &self,
        members: Vec<Member>,
        timetable: Option<&Timetable>,
        meter: Meter,
        write: impl FnOnce(&Stop) -> Result<Tally>,
    ) -> Result<Value> {
        let (received, groups) = (AtomicU64::new(0), u64::from(self.groups));
        let consume = |stop: &Stop| {
            threads::each(members, |member| member.run(timetable, &received, stop).inspect_err(|_| stop.raise()))
        };
        let (latencies, measured) = threads::beside(consume, |stop| {
            meter.measure(|| {
                let (written, deadline) = (write(stop)?, Instant::now() + PATIENCE);
                while received.load(Ordering::Relaxed) < written.records * groups
                    && !stop.is_raised()
                    && Instant::now() < deadline
                {
                    std::thread::sleep(POLL_INTERVAL);
                }
                Ok(written)
            })
        })?;
        let (written, received) = (measured.tally.records, received.into_inner());
        if received != written * groups {
            return Err(format!("{written} records were written, and {groups} group(s) read {received}").into());
        }
        let mut report = measured.to_json();
        report["received"] = percentiles(latencies.into_iter().flatten());
        Ok(report)
    }
}

impl Member<'_> {
    /// Returns how long after it was due each batch arrived, if there is a timetable.
    fn run(mut self, timetable: Option<&Timetable>, received: &AtomicU64, stop: &Stop) -> Result<Vec<Duration>> {
        let (mut latencies, mut committed_at) = (Vec::new(), Instant::now());
        while !stop.is_raised() {
            let before = self.consumer.tally.records;
            self.consumer.ask()?;
            let (arrived, now) = (self.consumer.receive()?, Instant::now());
            received.fetch_add(self.consumer.tally.records - before, Ordering::Relaxed);
            if let Some(timetable) = timetable {
                let dues = arrived.into_iter().flat_map(|(partition, offsets)| timetable.due_at(partition, offsets));
                for due in dues {
                    latencies.push(now.checked_duration_since(due).ok_or("a batch arrived before it was due")?);
                }
            }
            if now - committed_at > COMMIT_INTERVAL {
                self.committer.send(&self.consumer.next_offsets)?;
                committed_at = now;
            }
        }
        self.committer.check_last()?;
        self.consumer.close()?;
        Ok(latencies)
    }
}
