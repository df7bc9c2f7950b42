//! A load generator that finds a broker's own ceiling.
//!
//! It replays ready-made requests from one thread, so that one core of client outruns one core of
//! broker. It speaks only the Kafka protocol and treats every broker alike. Every command stops by
//! itself, fails on any error code, and prints one line of JSON. `scripts/compare` drives it.

mod batch;
mod compaction;
mod connection;
mod fetch;
mod group;
mod measure;
mod produce;
mod replay;
mod skim;
mod topic;
mod transaction;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::{Value, json};

use measure::Meter;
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

/// How many offsets each request of the commit flood carries.
const COMMITTED_PARTITIONS: i32 = 3;

#[derive(Parser)]
#[command(about = "Floods a Kafka cluster with ready-made requests")]
struct Options {
    /// A broker's address. Groups, transactions and compaction are measured on a cluster of one.
    #[arg(long, global = true, default_value = "127.0.0.1:9092")]
    bootstrap: SocketAddr,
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
    /// Floods a topic that exists, and leaves the records there.
    Fill {
        flood: Flood,
        #[command(flatten)]
        run: Run,
        #[arg(long)]
        topic: String,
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
struct Run {
    /// Stop sending after this long.
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// Stop sending after writing this much.
    #[arg(long, default_value_t = 2048)]
    max_mib: u32,
    /// Also report these processes' CPU time during the flood.
    #[arg(long, num_args = 1..)]
    broker_pid: Vec<u32>,
}

impl Run {
    fn limit(&self) -> Result<Limit> {
        Ok(Limit { duration: Duration::try_from_secs_f64(self.seconds)?, bytes: u64::from(self.max_mib) * MIB })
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
    Fetch,
}

impl Flood {
    fn shape(self) -> Shape {
        let (partitions, connections, batches_per_request, records_per_batch, value_bytes) = match self {
            Self::OneBatch => (12, 4, 1, 15, 1024),
            Self::TwelveBatches => (12, 4, 12, 15, 1024),
            Self::LargeBatches | Self::Fetch => (12, 4, 4, 120, 1024),
            Self::SmallRecords => (12, 4, 4, 140, 100),
            Self::Unbatched => (12, 50, 1, 1, 100),
            Self::ManyPartitions => (288, 50, 32, 1, 1024),
        };
        Shape { partitions, connections, batches_per_request, records_per_batch, value_bytes }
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

fn execute(Options { bootstrap, command }: Options) -> Result<Value> {
    match command {
        Command::Run { flood, run } => {
            Topic::temporary(bootstrap, flood.shape().partitions, |topic| run_flood(bootstrap, topic, flood, &run))
        }
        Command::Fill { flood, run, topic } => {
            let topic = Topic { name: topic, partitions: flood.shape().partitions };
            Ok(produce::flood(bootstrap, &topic, flood.shape(), run.limit()?, run.meter())?.to_json())
        }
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
        Command::Count(topic) => Ok(json!({ "records": fetch::read_back(bootstrap, &topic, 1)?.records })),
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
fn run_flood(broker: SocketAddr, topic: &Topic, flood: Flood, run: &Run) -> Result<Value> {
    let (shape, Limit { duration, bytes }, meter) = (flood.shape(), run.limit()?, run.meter());
    let limit = match flood {
        Flood::Fetch => Limit { duration: connection::PATIENCE, bytes: bytes.min(FETCHED_LOG_BYTES) },
        _ => Limit { duration, bytes },
    };
    let written = produce::flood(broker, topic, shape, limit, meter)?;

    let log = fetch::read_back(broker, topic, shape.connections)?;
    log.expect_records(written.tally.records + topic.partitions as u64)?;
    if flood != Flood::Fetch {
        return Ok(written.to_json());
    }
    // Writing the log back to disk is no part of the cost of reading it.
    rustix::fs::sync();
    Ok(fetch::flood(&log, Limit { duration, bytes: u64::MAX }, meter)?.to_json())
}

fn unix_seconds() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}
