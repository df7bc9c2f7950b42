//! A shard's standing with the kernel's scheduler.

/// Below the kernel's own slice, which is 700 µs or more.
const SLICE_NS: u64 = 500_000;
/// Keeps helper threads, which shards start, from inheriting the slice.
const SCHED_FLAG_RESET_ON_FORK: u64 = 1;

/// Asks for a short slice. From Linux 6.12 on, such a thread takes the core when it wakes, instead of waiting out the
/// turn of the cleaner or of writeback. Its share of the core stays the same, so this needs no privilege.
///
/// Older kernels ignore it. A policy that the operator chose is left alone.
pub fn run_at_once_when_woken() {
    let Some(mut attributes) = attributes().filter(|it| it.sched_policy == libc::SCHED_OTHER as u32) else { return };
    (attributes.sched_runtime, attributes.sched_flags) = (SLICE_NS, SCHED_FLAG_RESET_ON_FORK);
    // SAFETY: the kernel only reads the structure, whose size it filled in itself.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

fn attributes() -> Option<libc::sched_attr> {
    // SAFETY: the structure holds only integers, and the kernel writes no more of it than the size that it is given.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let result = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0);
        (result == 0).then_some(attributes)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_slice_is_short_where_the_kernel_has_one_and_is_not_inherited() {
        let shard = thread::spawn(|| {
            let before = attributes().unwrap();
            run_at_once_when_woken();
            let (after, child) = (attributes().unwrap(), thread::spawn(attributes).join().unwrap().unwrap());
            let has_slices = before.sched_runtime > 0 && before.sched_policy == libc::SCHED_OTHER as u32;
            assert_eq!(after.sched_runtime, if has_slices { SLICE_NS } else { before.sched_runtime });
            assert_eq!((after.sched_nice, child.sched_runtime), (before.sched_nice, before.sched_runtime));
        });
        shard.join().unwrap();
    }
}
