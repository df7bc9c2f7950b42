//! Running blocking work side by side.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::ScopedJoinHandle;

use crate::Result;

/// Gives each item a thread, and returns the outcomes in order.
pub fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(join).collect()
    })
}

/// Runs `background` for as long as `work` takes. The flag tells `background` to stop, and is also raised if it fails.
pub fn beside<B: Send, T>(
    background: impl FnOnce(&Stop) -> Result<B> + Send,
    work: impl FnOnce(&Stop) -> Result<T>,
) -> Result<(B, T)> {
    let stop = Stop::default();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| background(&stop).inspect_err(|_| stop.raise()));
        let outcome = work(&stop);
        stop.raise();
        Ok((join(thread)?, outcome?))
    })
}

pub fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| "a thread of the load panicked")?
}

#[derive(Default)]
pub struct Stop(AtomicBool);

impl Stop {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
