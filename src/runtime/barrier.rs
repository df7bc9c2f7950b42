//! Keeps a shard that goes to sleep from interrupting all the others.
//!
//! Before every sleep glommio calls `membarrier`, which interrupts each core that runs a thread of the process. It
//! orders the wake-ups that glommio passes between cores, and we use none: lanes ring a socket, and glommio's one
//! blocking thread shares its shard's core. glommio has no switch for it, so a seccomp filter answers in the kernel's
//! place.

use std::mem::offset_of;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter, sock_fprog};

/// The low half of the first argument.
const COMMAND_AT: usize = offset_of!(seccomp_data, args) + if cfg!(target_endian = "big") { 4 } else { 0 };

/// For this thread and those that it starts. Where the call is refused the barrier stays, which only costs time.
pub(super) fn skip_barrier_before_sleep() {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |position: usize| step(BPF_LD | BPF_W | BPF_ABS, position as u32, 0);
    let skip_unless = |value: u32, steps: u8| step(BPF_JMP | BPF_JEQ | BPF_K, value, steps);
    let mut filter = [
        load(offset_of!(seccomp_data, nr)),
        skip_unless(libc::SYS_membarrier as u32, 3),
        load(COMMAND_AT),
        skip_unless(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED as u32, 1),
        // Error number 0 is success.
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    if rustix::thread::set_no_new_privs(true).is_ok() {
        // Without the flag, older kernels would take the thread for a sandbox and slow its speculation.
        let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the program and its steps outlive the call, which copies them.
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel refuses these flags, so only the filter can answer with success.
    fn is_skipped(command: libc::c_int) -> bool {
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0xff, 0) == 0 }
    }

    #[test]
    fn only_that_barrier_is_skipped_and_only_on_the_thread_that_asked() {
        let on_a_shard = || {
            skip_barrier_before_sleep();
            [libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED, libc::MEMBARRIER_CMD_GLOBAL].map(is_skipped)
        };
        assert_eq!(std::thread::spawn(on_a_shard).join().unwrap(), [true, false]);
        assert!(!is_skipped(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED));
    }
}
