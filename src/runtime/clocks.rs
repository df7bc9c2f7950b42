//! The time of day, the time that has passed, and the time that was spent working.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::types::Now;

/// Reads both clocks.
pub fn now() -> Now {
    Now { monotonic_ms: monotonic_us() / 1000, wall_ms: wall_ms() }
}

/// The same clock on every thread.
pub fn monotonic_us() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_micros() as u64
}

pub fn wall_ms() -> i64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

/// For how long this shard has run tasks or polled its ring since the last call. Its executor counts that anyway.
pub fn take_busy_us() -> u64 {
    glommio::executor().executor_stats().total_runtime().as_micros() as u64
}

pub fn thread_cpu_us() -> u64 {
    read_us(ClockId::ThreadCPUTime)
}

pub fn process_cpu_us() -> u64 {
    read_us(ClockId::ProcessCPUTime)
}

fn read_us(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
