//! `ringway size`: works out a topic's partitions, or a link's socket buffers.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};

use super::security::SecurityArgs;
use crate::client::Security;
use crate::runtime::machine::read_sysctl;
use crate::sizing::buffer::Buffer;
use crate::sizing::measure::{Load, Measured, Scratch};
use crate::sizing::partitions::Partitions;
use crate::sizing::units::{Rate, Size, parse_time};

/// Far above what brokers take by default, and small enough to build in memory.
const BATCH_MAX: Size = Size(64 << 20);

#[derive(clap::Subcommand)]
pub enum SizeCommand {
    /// How many partitions a topic needs for a rate
    Partitions(PartitionsArgs),
    /// How large a socket buffer fills a link, and whether this host's sysctls allow it
    Buffer(BufferArgs),
}

#[derive(clap::Args)]
pub struct PartitionsArgs {
    /// The topic's peak rate, such as 1000MB/s, 1GiB/s or 8Gbps
    #[arg(long, value_name = "RATE")]
    target: Rate,

    /// What one partition takes from a producer
    #[arg(long, value_name = "RATE", required_unless_present = "bootstrap_server")]
    producer: Option<Rate>,

    /// What one consumer gets through, its own processing included
    #[arg(long, value_name = "RATE", required_unless_present = "bootstrap_server")]
    consumer: Option<Rate>,

    /// Measure the rates that are not given, on a scratch topic that is then deleted
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,

    #[command(flatten)]
    security: SecurityArgs,

    #[command(flatten)]
    load: LoadArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The measurement")]
#[group(requires = "bootstrap_server", multiple = true)]
struct LoadArgs {
    /// The size of each record's value
    #[arg(long, value_name = "SIZE", default_value = "1KiB", value_parser = parse_batch_size)]
    record_size: usize,

    /// The producer's batch.size
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = parse_batch_size)]
    batch_size: usize,

    /// The scratch topic's replicas [default: the cluster's default.replication.factor]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,

    /// Stop producing after this long
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_time)]
    duration: Duration,

    /// Stop producing after this much
    #[arg(long, value_name = "SIZE", default_value = "512MB")]
    max_size: Size,
}

#[derive(clap::Args)]
pub struct BufferArgs {
    /// The link's rate, such as 10Gbps or 125MB/s
    #[arg(long, value_name = "RATE")]
    bandwidth: Rate,

    /// The round-trip time, as ping gives it, such as 50ms
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    rtt: Duration,
}

fn parse_batch_size(text: &str) -> Result<usize, String> {
    let Size(bytes) = text.parse()?;
    if bytes > BATCH_MAX.0 { Err(format!("the limit is {} bytes", BATCH_MAX.0)) } else { Ok(bytes as usize) }
}

pub fn run(command: &SizeCommand) -> ExitCode {
    let report = match command {
        SizeCommand::Partitions(args) => partitions(args),
        SizeCommand::Buffer(args) => Ok(Buffer::new(args.bandwidth, args.rtt, read_sysctl).to_string()),
    };
    let write = |report: String| {
        super::write_out(report.as_bytes()).map_err(|error| format!("cannot write the report: {error}"))
    };
    match report.and_then(write) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn partitions(args: &PartitionsArgs) -> Result<String, String> {
    let target = args.target;
    if let (Some(producer), Some(consumer)) = (args.producer, args.consumer) {
        return Ok(Partitions { target, producer, consumer }.to_string());
    }
    let LoadArgs { record_size, batch_size, replication_factor, duration, max_size } = args.load;
    let load = Load {
        record_bytes: record_size,
        batch_bytes: batch_size,
        replication_factor,
        time_max: duration,
        size_max: max_size,
    };
    let bootstrap = args.bootstrap_server.as_deref().expect("clap requires it unless both rates are given");
    let security = args.security.load().map_err(|problem| problem.to_string())?;
    let Measured { leader, replicas, size, producer, consumer } = measure(bootstrap, security, &load)?;

    let sized =
        Partitions { target, producer: args.producer.unwrap_or(producer), consumer: args.consumer.unwrap_or(consumer) };
    let unused = |given: Option<Rate>| if given.is_some() { " (not used: the rate was given)" } else { "" };
    Ok(format!(
        "{sized}\n\
         Measured with {size} on one partition, led by node {}, with replication factor {replicas}:\n  \
         producer    {producer} with acks=all, records of {record_size} bytes and batch.size={batch_size}{}\n  \
         consumer    {consumer} when it only verifies checksums{}\n\n\
         These are ceilings: the clients here do no other work, and only one partition was loaded.\n\
         A consumer's own processing is usually the limit. Time that, and give it as --consumer.\n",
        leader.id,
        unused(args.producer),
        unused(args.consumer),
    ))
}

fn measure(bootstrap: &str, security: Security, load: &Load) -> Result<Measured, String> {
    // The first signal ends the load, so that the topic is still deleted. A second ends the process.
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, is_interrupted.clone())
            .and_then(|_| signal_hook::flag::register(signal, is_interrupted.clone()))
            .map_err(|error| format!("cannot handle signals: {error}"))?;
    }
    let scratch = Scratch::create(bootstrap, security, load, &is_interrupted).map_err(|error| error.to_string())?;
    eprintln!("Producing to the scratch topic {} for up to {:?} or {}.", scratch.name, load.time_max, load.size_max);
    let measured = scratch.measure(load);
    if let Err(error) = scratch.delete() {
        eprintln!("warning: delete the topic {} yourself, because that failed: {error}", scratch.name);
    }
    measured.map_err(|error| error.to_string())
}
