//! What the kernel says of this process. A figure that it withholds is zero.

use std::fs;

use rustix::process::{Resource, getrlimit};

use crate::metrics::figures::ProcessFigures;
use crate::runtime;

pub fn figures(started_wall_ms: i64) -> ProcessFigures {
    let pages = fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse().ok());
    ProcessFigures {
        cpu_us: runtime::process_cpu_us(),
        resident_bytes: pages.unwrap_or(0u64) * rustix::param::page_size() as u64,
        descriptors: fs::read_dir("/proc/self/fd").map_or(0, Iterator::count),
        descriptors_max: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        started_wall_ms,
    }
}
