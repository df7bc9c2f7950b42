//! One value, from any thread to a task on the shard that made the channel.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::lanes::{RemoteWaker, Waiter};

struct Slot<T> {
    value: Option<T>,
    closed: bool,
    awaited: bool,
}

pub struct Sender<T> {
    slot: Arc<Mutex<Slot<T>>>,
    waker: RemoteWaker,
    value: Option<T>,
}

/// Yields the value, or `None` if the sender was dropped without one.
pub struct Receiver<T> {
    slot: Arc<Mutex<Slot<T>>>,
    waiter: Waiter,
}

pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let slot = Arc::new(Mutex::new(Slot { value: None, closed: false, awaited: false }));
    let waiter = Waiter::default();
    (Sender { slot: slot.clone(), waker: waiter.remote(), value: None }, Receiver { slot, waiter })
}

impl<T> Sender<T> {
    pub fn send(mut self, value: T) {
        self.value = Some(value);
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        let awaited = {
            let mut slot = self.slot.lock().expect("a panic aborts");
            slot.value = self.value.take();
            slot.closed = true;
            slot.awaited
        };
        if awaited {
            self.waker.wake();
        }
    }
}

impl<T> Future for Receiver<T> {
    type Output = Option<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let mut slot = self.slot.lock().expect("a panic aborts");
        if slot.closed {
            return Poll::Ready(slot.value.take());
        }
        slot.awaited = true;
        self.waiter.register(context);
        Poll::Pending
    }
}
