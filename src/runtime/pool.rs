//! Unpinned helper threads, for calls that can block in the kernel.
//!
//! The queue is bounded by its callers: each partition and each connection waits for one job at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use super::{machine, oneshot};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    idle_threads: usize,
}

struct Shared {
    name: &'static str,
    threads_max: usize,
    queue: Mutex<Queue>,
    has_jobs: Condvar,
}

/// Starts its threads as they are needed.
pub struct Pool(Arc<Shared>);

impl Pool {
    pub fn new(name: &'static str, threads_max: usize) -> Self {
        Self(Arc::new(Shared { name, threads_max, queue: Mutex::default(), has_jobs: Condvar::new() }))
    }

    /// Queues `work` at once. It runs even if the result is never awaited.
    pub fn run<T, W>(&self, work: W) -> impl Future<Output = T> + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.push(Box::new(move || sender.send(work())));
        async { receiver.await.expect("every job runs") }
    }

    fn push(&self, job: Job) {
        let mut queue = self.0.queue.lock().expect("a panic aborts");
        queue.jobs.push_back(job);
        if queue.jobs.len() > queue.idle_threads && queue.threads < self.0.threads_max {
            let shared = self.0.clone();
            match thread::Builder::new().name(self.0.name.into()).spawn(move || shared.work()) {
                Ok(_) => queue.threads += 1,
                Err(error) => assert!(queue.threads > 0, "cannot start a helper thread: {error}; raise `ulimit -u`"),
            }
        }
        drop(queue);
        self.0.has_jobs.notify_one();
    }
}

impl Shared {
    fn work(&self) {
        // A new thread inherits the pinning of the shard that started it. If this fails it merely stays there.
        let _ = machine::pin_thread(machine::allowed_cpus());
        let mut queue = self.queue.lock().expect("a panic aborts");
        loop {
            if let Some(job) = queue.jobs.pop_front() {
                drop(queue);
                job();
                queue = self.queue.lock().expect("a panic aborts");
            } else {
                queue.idle_threads += 1;
                queue = self.has_jobs.wait(queue).expect("a panic aborts");
                queue.idle_threads -= 1;
            }
        }
    }
}
