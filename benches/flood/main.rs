//! A load generator that finds a broker's own ceiling.
//!
//! It replays ready-made requests, so that one core of client outruns one core of
//! broker. It speaks only the Kafka protocol and treats every broker alike. Every command stops by
//! itself, fails on any error code, and prints one line of JSON. `scripts/compare` drives it.

mod batch;
mod compaction;
mod connection;
mod consumer;
mod disk;
mod fetch;
mod group;
mod measure;
mod paced;
mod produce;
mod replay;
mod skim;
mod tail;
mod threads;
mod tls;
mod topic;
mod transaction;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::{Value, json};

use fetch::Log;
use measure::{Measurement, Meter};
use produce::Shape;
use replay::Limit;
use topic::Topic;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

const MIB: u64 = 1 << 20;

/// How much the fetch flood writes, to read it over and over. Far more than any CPU cache holds.
const FETCHED_LOG_BYTES: u64 = 512 * MIB;

/// Each member of a group is a thread and a connection.
const MAX_MEMBERS: i64 = 2000;

/// The widest flood then still fits the 10,000 partitions that one request may create.
const MAX_SCALE: i64 = 32;

/// How many offsets each request of the commit flood carries.
const COMMITTED_PARTITIONS: i32 = 3;

#[derive(Parser)]
#[command(about = "Floods a Kafka cluster with ready-made requests")]
struct Options {
    /// A broker's address. Transactions and compaction are measured on a cluster of one.
    #[arg(long, global = true, default_value = "127.0.0.1:9092")]
    bootstrap: SocketAddr,
    /// Multiplies a flood's partitions and connections, for a broker with that many cores.
    #[arg(long, global = true, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=MAX_SCALE))]
    scale: u16,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Creates a topic, floods it, checks that it holds what was acknowledged, and deletes it.
    Run {
        flood: Flood,
        #[command(flatten)]
        run: Run,
    },
    /// The fetch flood, over TLS 1.3 with AES-256-GCM.
    FetchOverTls {
        #[command(flatten)]
        listener: tls::Listener,
        #[command(flatten)]
        run: Run,
    },
    /// Floods a topic, and leaves the records there.
    Fill {
        flood: Flood,
        #[command(flatten)]
        run: Run,
        #[arg(long)]
        topic: String,
        /// Create the topic first.
        #[arg(long)]
        create: bool,
    },
    /// The fetch flood on a topic that `fill` made. It counts the reading that prepares the flood too.
    Reread {
        #[command(flatten)]
        run: Run,
        #[arg(long)]
        topic: String,
    },
    /// Writes to a new topic, with groups of consumers at its tail.
    Tail {
        flood: Flood,
        #[command(flatten)]
        run: Run,
        #[command(flatten)]
        tail: tail::Options,
    },
    /// Floods a new topic while retention deletes, and times steady producers at the start and the end.
    Retain {
        #[command(flatten)]
        run: Run,
        #[arg(long)]
        retained_mib: u32,
    },
    /// Reads a topic once, and times steady producers meanwhile.
    Drain {
        #[command(flatten)]
        run: Run,
        #[command(flatten)]
        topic: Topic,
    },
    /// Writes to and fetches from one partition, in a fetch session that holds many.
    Session {
        #[command(flatten)]
        run: Run,
        #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
        partitions: i32,
    },
    /// Floods the group coordinator with offset commits.
    Commits(Run),
    /// Commits transactions of one record each, from many producers at once.
    Transactions(Run),
    /// Times a new classic group until each of its members holds a partition.
    Settle {
        #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(i32).range(1..=MAX_MEMBERS))]
        members: i32,
        /// Report the median of this many groups, formed one after another.
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
        groups: u16,
    },
    /// Times the compaction of one partition, and a producer's latency before and during it.
    Compact {
        #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
        mib: u32,
    },
    /// Reads a topic from offset 0 to its end, and counts the records.
    Count(Topic),
    /// Deletes a topic.
    Delete(Topic),
    /// Retries until every partition has acknowledged a write. The broker need not be up yet.
    WriteEach {
        #[command(flatten)]
        topic: Topic,
        /// Create the topic first.
        #[arg(long)]
        create: bool,
    },
}

#[derive(Args)]
// The group would have the name of the command.
#[group(skip)]
struct Run {
    /// Stop sending after this long.
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// Stop sending after writing this much.
    #[arg(long, default_value_t = 2048)]
    max_mib: u32,
    /// Divide a flood's connections between this many threads.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// Also report these processes' CPU time during the flood.
    #[arg(long, num_args = 1..)]
    broker_pid: Vec<u32>,
}

impl Run {
    fn limit(&self) -> Result<Limit> {
        let duration = Duration::try_from_secs_f64(self.seconds)?;
        Ok(Limit { duration, bytes: u64::from(self.max_mib) * MIB, threads: self.threads.into() })
    }

    fn meter(&self) -> Meter<'_> {
        Meter { broker_pids: &self.broker_pid }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Flood {
    OneBatch,
    TwelveBatches,
    LargeBatches,
    SmallRecords,
    Unbatched,
    ManyPartitions,
    Keyed,
    Fetch,
}

impl Flood {
    fn shape(self, scale: u16) -> Shape {
        let shape = match self {
            Self::OneBatch => Shape::new(12, 4, 1, 15, 1024),
            Self::TwelveBatches => Shape::new(12, 4, 12, 15, 1024),
            Self::LargeBatches | Self::Fetch => Shape::new(12, 4, 4, 120, 1024),
            Self::SmallRecords => Shape::new(12, 4, 4, 140, 100),
            Self::Unbatched => Shape::new(12, 50, 1, 1, 100),
            Self::ManyPartitions => Shape::new(288, 50, 32, 1, 1024),
            Self::Keyed => Shape { is_keyed: true, ..Shape::new(288, 100, 32, 1, 1024) },
        };
        shape.times(scale)
    }
}

fn main() -> ExitCode {
    match execute(Options::parse()) {
        Ok(report) => {
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn execute(Options { bootstrap, scale, command }: Options) -> Result<Value> {
    let on_new_topic = |flood: Flood, work: &dyn Fn(&Topic, Shape) -> Result<Value>| {
        Topic::temporary(bootstrap, flood.shape(scale).partitions, |topic| work(topic, flood.shape(scale)))
    };
    match command {
        Command::Run { flood: Flood::Fetch, run } => on_new_topic(Flood::Fetch, &|topic, shape| {
            let log = log_to_fetch(bootstrap, topic, shape, &run)?;
            Ok(fetch::flood(&log, Limit { bytes: u64::MAX, ..run.limit()? }, run.meter())?.to_json())
        }),
        Command::Run { flood, run } => on_new_topic(flood, &|topic, shape| {
            Ok(write_and_read_back(bootstrap, topic, shape, run.limit()?, run.meter())?.0.to_json())
        }),
        Command::FetchOverTls { listener, run } => on_new_topic(Flood::Fetch, &|topic, shape| {
            let log = log_to_fetch(bootstrap, topic, shape, &run)?;
            Ok(fetch::flood_over_tls(&log, &listener, run.limit()?, run.meter())?.to_json())
        }),
        Command::Fill { flood, run, topic, create } => {
            let topic = Topic { name: topic, partitions: flood.shape(scale).partitions };
            if create {
                topic.write_each(bootstrap, true)?;
            }
            let mut report =
                produce::flood(bootstrap, &topic, flood.shape(scale), run.limit()?, run.meter())?.to_json();
            report["partitions"] = topic.partitions.into();
            Ok(report)
        }
        Command::Reread { run, topic } => {
            let (shape, limit) = (Flood::Fetch.shape(scale), Limit { bytes: u64::MAX, ..run.limit()? });
            let topic = Topic { name: topic, partitions: shape.partitions };
            let read = || {
                let log = fetch::read_back(bootstrap, &topic, shape.connections)?;
                Ok([log.tally, fetch::flood(&log, limit, run.meter())?.tally].into_iter().sum())
            };
            Ok(run.meter().measure(read)?.to_json())
        }
        Command::Tail { flood, run, tail } => {
            on_new_topic(flood, &|topic, shape| tail.run(bootstrap, topic, shape, run.limit()?, run.meter()))
        }
        Command::Retain { run, retained_mib } => on_new_topic(Flood::TwelveBatches, &|topic, shape| {
            disk::flood_with_retention(
                bootstrap,
                topic,
                shape,
                u64::from(retained_mib) * MIB,
                run.limit()?,
                run.meter(),
            )
        }),
        Command::Drain { run, topic } => disk::drain(bootstrap, &topic, scale, run.meter()),
        Command::Session { run, partitions } => Topic::temporary(bootstrap, partitions, |topic| {
            consumer::one_active_partition(bootstrap, topic, run.limit()?.duration, run.meter())
        }),
        Command::Commits(run) => Topic::temporary(bootstrap, COMMITTED_PARTITIONS, |topic| {
            Ok(group::commit_flood(bootstrap, topic, run.limit()?, run.meter())?.to_json())
        }),
        Command::Transactions(run) => Topic::temporary(bootstrap, transaction::PRODUCERS, |topic| {
            transaction::flood(bootstrap, topic, run.limit()?.duration, run.meter())
        }),
        Command::Settle { members, groups } => Topic::temporary(bootstrap, members, |topic| {
            let mut times = (0..groups).map(|_| group::settle(bootstrap, topic)).collect::<Result<Vec<_>>>()?;
            times.sort();
            Ok(json!({ "median_s": times[times.len() / 2].as_secs_f64() }))
        }),
        Command::Compact { mib } => Topic::temporary(bootstrap, 1, |probed| {
            Topic::temporary(bootstrap, 1, |log| compaction::run(bootstrap, log, probed, u64::from(mib) * MIB))
        }),
        Command::Count(topic) => Ok(json!({ "records": fetch::read_back(bootstrap, &topic, 1)?.tally.records })),
        Command::Delete(topic) => topic.delete(bootstrap).map(|()| json!({})),
        Command::WriteEach { topic, create } => {
            // The caller launches the broker, so it needs times on a clock that both can read.
            let started_at_s = unix_seconds()?;
            let lowest_offset = topic.write_each(bootstrap, create)?;
            Ok(json!({
                "started_at_s": started_at_s,
                "finished_at_s": unix_seconds()?,
                "lowest_offset": lowest_offset,
            }))
        }
    }
}

/// Floods a topic in which each partition holds one record.
fn write_and_read_back(
    broker: SocketAddr,
    topic: &Topic,
    shape: Shape,
    limit: Limit,
    meter: Meter,
) -> Result<(Measurement, Log)> {
    let written = produce::flood(broker, topic, shape, limit, meter)?;
    let log = fetch::read_back(broker, topic, shape.connections)?;
    log.expect_records(written.tally.records + topic.partitions as u64)?;
    Ok((written, log))
}

fn log_to_fetch(broker: SocketAddr, topic: &Topic, shape: Shape, run: &Run) -> Result<Log> {
    let limit = run.limit()?;
    let bytes = limit.bytes.min(FETCHED_LOG_BYTES * shape.scale as u64);
    let limit = Limit { duration: connection::PATIENCE, bytes, ..limit };
    let (_, log) = write_and_read_back(broker, topic, shape, limit, run.meter())?;
    // Writing the log back to disk is no part of the cost of reading it.
    rustix::fs::sync();
    Ok(log)
}

fn unix_seconds() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}
