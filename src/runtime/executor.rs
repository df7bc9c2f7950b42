//! A shard's thread, and the tasks and timers on it.

use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, thread};

use futures_lite::FutureExt;
use glommio::timer::Timer;
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, getrlimit};

use super::{barrier, machine, scheduling, slices};

pub use glommio::Task;

/// glommio's smallest pool of registered buffers. Registered memory is locked, and users may lock little.
const REGISTERED_BYTES: usize = 64 << 10;
/// What glommio demands before it starts.
const LOCKED_BYTES_MIN: u64 = 512 << 10;
/// glommio's timers overflow on very long waits.
const WAIT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);

/// Why a shard cannot run on this machine.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is not available: {0}\n  try: Linux 5.8 or later with `sysctl kernel.io_uring_disabled=0`; \
         in Docker, a seccomp profile that allows the io_uring calls (--security-opt seccomp=...)"
    )]
    NoIoUring(io::Error),
    #[error(
        "too little locked memory for io_uring: the limit is {limit_kib} KiB\n  try: `ulimit -l 8192` or more, \
         LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 in Docker; or lower ringway.shards"
    )]
    LockedMemory { limit_kib: u64 },
    #[error("cannot start a shard on CPU {cpu}: {cause}\n  try: check ringway.cpus, `ulimit -n` and `ulimit -u`")]
    Other { cpu: usize, cause: String },
}

type Main = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// A pinned thread whose executor is up, and waits to be told what to run.
pub struct ShardThread(mpsc::Sender<Main>);

impl ShardThread {
    pub fn start(index: usize, cpu: usize) -> Result<Self, StartError> {
        probe_io_uring()?;
        let (report, started) = mpsc::channel();
        let (sender, receiver) = mpsc::channel::<Main>();
        let run = move || match make_executor(cpu) {
            Ok(executor) => {
                let _ = report.send(Ok(()));
                if let Ok(main) = receiver.recv() {
                    executor.run(async {
                        let _rounds = spawn(slices::keep_rounds());
                        main().await;
                    });
                }
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let spawned = thread::Builder::new().name(format!("shard-{index}")).spawn(run);
        spawned.and_then(|_| started.recv().expect("the thread reports")).map_err(|error| explain(cpu, &error))?;
        Ok(Self(sender))
    }

    pub fn run<F: Future<Output = ()> + 'static>(self, main: impl FnOnce() -> F + Send + 'static) {
        self.0.send(Box::new(|| Box::pin(main()))).expect("the thread waits for this");
    }
}

fn make_executor(cpu: usize) -> io::Result<LocalExecutor> {
    // glommio's own pinning reads a CPU list that ignores the affinity mask.
    machine::pin_thread(&[cpu])?;
    scheduling::run_at_once_when_woken();
    barrier::skip_barrier_before_sleep();
    let builder = LocalExecutorBuilder::new(Placement::Unbound);
    Ok(builder.preempt_timer(WAIT_MAX).io_memory(REGISTERED_BYTES).make()?)
}

/// glommio panics where io_uring is forbidden, so ask the kernel first.
fn probe_io_uring() -> Result<(), StartError> {
    // SAFETY: with a null parameter block the call creates nothing. It fails with EFAULT where io_uring is allowed.
    unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, std::ptr::null_mut::<u8>()) };
    let error = io::Error::last_os_error();
    if error.raw_os_error() != Some(libc::EFAULT) {
        return Err(StartError::NoIoUring(error));
    }
    match getrlimit(Resource::Memlock).current {
        Some(bytes) if bytes < LOCKED_BYTES_MIN => Err(StartError::LockedMemory { limit_kib: bytes >> 10 }),
        _ => Ok(()),
    }
}

fn explain(cpu: usize, error: &io::Error) -> StartError {
    match getrlimit(Resource::Memlock).current {
        Some(bytes) if error.kind() == io::ErrorKind::OutOfMemory => {
            StartError::LockedMemory { limit_kib: bytes >> 10 }
        }
        _ => StartError::Other { cpu, cause: error.to_string() },
    }
}

/// Starts a task, which is cancelled if the handle is dropped without `detach`. It may run before this returns.
pub fn spawn<T: 'static>(work: impl Future<Output = T> + 'static) -> Task<T> {
    glommio::spawn_local(work)
}

/// Runs `work` here and now, and gives it a task only if it has to wait. Nothing cancels it.
///
/// Spawning takes a process-wide lock, and most work on a request never waits.
pub fn run_now(work: impl Future<Output = ()> + 'static) {
    let mut work = Box::pin(work);
    if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        spawn(work).detach();
    }
}

pub async fn sleep(duration: Duration) {
    Timer::new(duration.min(WAIT_MAX)).await;
}

/// The result of `work`, or `None` if it takes longer than `limit`.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    let expire = async {
        sleep(limit).await;
        None
    };
    async { Some(work.await) }.or(expire).await
}

/// Has a hand-written future polled again after a while.
#[derive(Default)]
pub struct Alarm(Option<Timer>);

impl Alarm {
    /// Wakes the task within `delay`.
    pub fn wake_within<T>(&mut self, context: &mut Context<'_>, delay: Duration) -> Poll<T> {
        while Pin::new(self.0.get_or_insert_with(|| Timer::new(delay))).poll(context).is_ready() {
            self.0 = None;
        }
        Poll::Pending
    }
}
