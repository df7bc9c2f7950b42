//! What this machine, and the control group around the process, allow.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The process's affinity mask. The first call must come from an unpinned thread.
pub fn allowed_cpus() -> &'static [usize] {
    static CPUS: LazyLock<Vec<usize>> = LazyLock::new(|| match sched_getaffinity(None) {
        Ok(mask) => (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect(),
        Err(_) => vec![0],
    });
    &CPUS
}

/// How many cores the affinity mask and the control group's quota leave.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(super) fn pin_thread(cpus: &[usize]) -> io::Result<()> {
    let mut mask = CpuSet::new();
    cpus.iter().filter(|cpu| **cpu < CpuSet::MAX_CPU).for_each(|cpu| mask.set(*cpu));
    Ok(sched_setaffinity(None, &mask)?)
}

/// Raises the limits on open files and locked memory as far as is allowed, and gives the former.
pub fn raise_limits() -> u64 {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // If this is refused the present limit stays, and the caller works within it.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Linux's major and minor version.
pub fn kernel_version() -> [u32; 2] {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let mut numbers = release.split(|each: char| !each.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}

/// The machine's memory, or the control group's limit if that is lower.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let physical_bytes = system.totalram * u64::from(system.mem_unit);
    MEMORY_GROUP.as_ref().map_or(physical_bytes, |group| group.limit_bytes.min(physical_bytes))
}

/// The numbers of a sysctl such as `net.ipv4.tcp_rmem`, as the calling thread's network namespace has them.
pub fn read_sysctl(name: &str) -> Option<Vec<u64>> {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?;
    text.split_whitespace().map(|word| word.parse().ok()).collect()
}

/// The page cache's unwritten data, beside the amount at which the kernel makes writers sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirtyPages {
    pub dirty_bytes: u64,
    pub throttle_bytes: u64,
}

impl DirtyPages {
    /// Measures the machine and the control group, and gives whichever is closer to being throttled.
    pub fn measure() -> Option<Self> {
        let machine = Self::of_machine(&fs::read_to_string("/proc/vmstat").ok()?)?;
        let group = MEMORY_GROUP.as_ref().filter(|group| group.is_unified).and_then(|group| {
            let statistics = fs::read_to_string(group.folder.join("memory.stat")).ok()?;
            let system = rustix::system::sysinfo();
            // The kernel gives a group the same proportion of its limit as the machine has of its memory.
            let share = group.limit_bytes as f64 / (system.totalram as f64 * f64::from(system.mem_unit));
            Some(Self {
                dirty_bytes: field(&statistics, "file_dirty")? + field(&statistics, "file_writeback")?,
                throttle_bytes: (machine.throttle_bytes as f64 * share) as u64,
            })
        });
        [Some(machine), group].into_iter().flatten().min_by_key(|pages| pages.room_bytes())
    }

    pub fn room_bytes(self) -> u64 {
        self.throttle_bytes.saturating_sub(self.dirty_bytes)
    }

    fn of_machine(statistics: &str) -> Option<Self> {
        let bytes = |name| Some(field(statistics, name)? * rustix::param::page_size() as u64);
        Some(Self {
            dirty_bytes: bytes("nr_dirty")? + bytes("nr_writeback")?,
            // Writers run freely up to halfway between the two thresholds.
            throttle_bytes: bytes("nr_dirty_threshold")?.midpoint(bytes("nr_dirty_background_threshold")?),
        })
    }
}

fn field(statistics: &str, name: &str) -> Option<u64> {
    statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The enclosing control group with the lowest memory limit.
struct MemoryGroup {
    folder: PathBuf,
    limit_bytes: u64,
    /// Only version 2 of control groups throttles dirty pages by group.
    is_unified: bool,
}

static MEMORY_GROUP: LazyLock<Option<MemoryGroup>> = LazyLock::new(|| {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        Some(Path::new(path.trim_start_matches('/')).ancestors().filter_map(move |ancestor| {
            let folder = Path::new(root).join(ancestor);
            let limit_bytes = fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()?;
            Some(MemoryGroup { folder, limit_bytes, is_unified: controllers.is_empty() })
        }))
    });
    groups.flatten().min_by_key(|group| group.limit_bytes)
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_throttles_halfway_between_its_thresholds() {
        let statistics = "nr_dirty_threshold 400\nnr_dirty 30\nnr_writeback 20\nnr_dirty_background_threshold 200\n";
        let page_bytes = rustix::param::page_size() as u64;
        assert_eq!(DirtyPages::of_machine(statistics).unwrap().room_bytes(), 250 * page_bytes);
    }
}
