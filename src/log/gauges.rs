//! The watch's latest readings of the log folders and their block devices. Looking at them touches no disk.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::folder::{Folder, Space};
use crate::metrics::figures::{DeviceFigures, FolderFigures};

/// Readings are a second or more apart. Rates run from the first that is kept to the last.
const READINGS_MAX: usize = 8;
const READING_GAP: Duration = Duration::from_millis(900);
const SECTOR_BYTES: f64 = 512.0;

/// A count's recent readings, oldest first.
pub(super) struct Readings<T>(VecDeque<(Instant, T)>);

impl<T> Default for Readings<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Readings<T> {
    pub fn is_due(&self) -> bool {
        self.0.back().is_none_or(|(at, _)| at.elapsed() >= READING_GAP)
    }

    pub fn push(&mut self, at: Instant, reading: T) {
        self.0.drain(..self.0.len().saturating_sub(READINGS_MAX - 1));
        self.0.push_back((at, reading));
    }

    pub fn per_second(&self, count: impl Fn(&T) -> u64) -> f64 {
        let Some(((first_at, first), (last_at, last))) = self.0.front().zip(self.0.back()) else { return 0.0 };
        count(last).saturating_sub(count(first)) as f64 / (*last_at - *first_at).max(READING_GAP).as_secs_f64()
    }
}

/// From a device's `stat` file.
#[derive(Debug, PartialEq)]
pub(super) struct DeviceCounts {
    read_sectors: u64,
    written_sectors: u64,
    busy_ms: u64,
    queued_ms: u64,
}

impl DeviceCounts {
    fn parse(text: &str) -> Option<Self> {
        let field = |place| text.split_ascii_whitespace().nth(place)?.parse().ok();
        Some(Self { read_sectors: field(2)?, written_sectors: field(6)?, busy_ms: field(9)?, queued_ms: field(10)? })
    }
}

/// The block device under a folder, as its place in sysfs.
pub(super) struct Device(PathBuf);

impl Device {
    pub fn of(folder: &Folder) -> Option<Self> {
        let id = rustix::fs::fstat(&folder.directory).ok()?.st_dev;
        fs::canonicalize(format!("/sys/dev/block/{}:{}", rustix::fs::major(id), rustix::fs::minor(id))).ok().map(Self)
    }

    pub fn read(&self) -> Option<DeviceCounts> {
        DeviceCounts::parse(&fs::read_to_string(self.0.join("stat")).ok()?)
    }
}

/// What was last read of one folder.
#[derive(Default)]
pub(super) struct Gauges {
    pub space: Option<Space>,
    pub device: Readings<DeviceCounts>,
    /// How many direct writes and forced syncs there have been, and their microseconds.
    pub waits: Readings<(u64, u64)>,
}

impl Gauges {
    /// The figures of its logs are left at zero.
    pub fn figures(&self, folder: &Folder, device: Option<&Device>) -> FolderFigures {
        let Space { total, free, reserve } = self.space.unwrap_or(Space { total: 0, free: 0, reserve: 0 });
        let name = device.and_then(|device| device.0.file_name());
        let (waits, waited_us) = (self.waits.per_second(|totals| totals.0), self.waits.per_second(|totals| totals.1));
        FolderFigures {
            path: folder.path.display().to_string(),
            is_offline: folder.is_offline(),
            total_bytes: total,
            free_bytes: free,
            reserve_bytes: reserve,
            waiting_writes: waited_us / 1e6,
            write_wait_us: if waits > 0.0 { (waited_us / waits) as u64 } else { 0 },
            device: name.and_then(|name| self.device_figures(name.to_string_lossy().into_owned())),
            ..FolderFigures::default()
        }
    }

    fn device_figures(&self, name: String) -> Option<DeviceFigures> {
        let readings = &self.device;
        Some(DeviceFigures {
            name,
            busy_ms: readings.0.back()?.1.busy_ms,
            utilisation: (readings.per_second(|counts| counts.busy_ms) / 1000.0).min(1.0),
            queue_depth: readings.per_second(|counts| counts.queued_ms) / 1000.0,
            read_bytes_per_second: readings.per_second(|counts| counts.read_sectors) * SECTOR_BYTES,
            written_bytes_per_second: readings.per_second(|counts| counts.written_sectors) * SECTOR_BYTES,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utilisation_is_the_busy_time_of_the_readings_that_are_kept() {
        let (mut gauges, start) = (Gauges::default(), Instant::now());
        for second in 0..20u64 {
            // Idle at first, and then busy for three quarters of each second.
            let busy = second.saturating_sub(10);
            let stat = format!("  9 0 40 7  5 0 {} 3  0 {} {}  0 0 0 0\n", busy * 2048, busy * 750, busy * 3000);
            gauges.device.push(start + Duration::from_secs(second), DeviceCounts::parse(&stat).unwrap());
        }
        let device = gauges.device_figures("vda".into()).unwrap();
        assert_eq!((device.utilisation, device.queue_depth, device.busy_ms), (0.75, 3.0, 6750));
        assert_eq!((device.read_bytes_per_second, device.written_bytes_per_second), (0.0, 1048576.0));
        assert_eq!(DeviceCounts::parse("1 2 3"), None);
    }
}
