//! Waiting for other tasks of the same shard.

use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};

/// The tasks that wait for some state to change.
#[derive(Default)]
pub struct Notify {
    wakers: RefCell<Vec<Waker>>,
}

impl Notify {
    pub fn register(&self, context: &Context<'_>) {
        let mut wakers = self.wakers.borrow_mut();
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
    }

    pub fn wake_all(&self) {
        self.wakers.take().into_iter().for_each(Waker::wake);
    }

    /// Waits until `holds`, which is asked again after every `wake_all`.
    pub async fn until(&self, holds: impl Fn() -> bool) {
        std::future::poll_fn(|context| {
            if holds() {
                return Poll::Ready(());
            }
            self.register(context);
            Poll::Pending
        })
        .await
    }
}

/// Lets tasks go one at a time, in the order in which they asked. A task that has asked must not be cancelled.
#[derive(Default)]
pub struct Turns {
    issued: Cell<u64>,
    finished: Cell<u64>,
    changed: Notify,
}

/// A turn, which ends when this is dropped.
pub struct Turn<'a>(&'a Turns);

impl Turns {
    pub async fn take(&self) -> Turn<'_> {
        let ticket = self.issued.replace(self.issued.get() + 1);
        self.changed.until(|| self.finished.get() == ticket).await;
        Turn(self)
    }

    /// Waits until fewer than `count` tasks have a turn or wait for one.
    pub async fn until_fewer_than(&self, count: u64) {
        self.changed.until(|| self.issued.get() - self.finished.get() < count).await;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.finished.set(self.0.finished.get() + 1);
        self.0.changed.wake_all();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;

    #[test]
    fn turns_come_in_the_order_in_which_they_were_asked_for() {
        let turns = Turns::default();
        let context = &mut Context::from_waker(Waker::noop());
        let (first, mut second, mut third) = (pin!(turns.take()), pin!(turns.take()), pin!(turns.take()));

        let running = first.poll(context);
        assert!(running.is_ready());
        assert!(second.as_mut().poll(context).is_pending());
        assert!(third.as_mut().poll(context).is_pending());

        drop(running);
        assert!(third.as_mut().poll(context).is_pending());
        assert!(second.poll(context).is_ready());
        assert!(third.poll(context).is_ready());
    }
}
