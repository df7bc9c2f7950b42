//! What the main thread waits for: signals, and word from the quorum.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::quorum::{Milestone, QuorumError, Report};

pub enum Event {
    Signal,
    Reached(Milestone),
}

pub struct Events {
    sender: Sender<Result<Event, QuorumError>>,
    receiver: Receiver<Result<Event, QuorumError>>,
}

impl Events {
    pub fn listen() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let (mut signals, signalled) = (Signals::new([SIGTERM, SIGINT])?, sender.clone());
        let run = move || signals.forever().for_each(|_| drop(signalled.send(Ok(Event::Signal))));
        thread::Builder::new().name("signals".to_owned()).spawn(run)?;
        Ok(Self { sender, receiver })
    }

    pub fn report(&self) -> Report {
        let sender = self.sender.clone();
        Box::new(move |report| drop(sender.send(report.map(Event::Reached))))
    }

    /// Puts back a signal that came too early to be acted on.
    pub fn repeat_signal(&self) {
        let _ = self.sender.send(Ok(Event::Signal));
    }

    pub fn next(&self) -> Result<Event, QuorumError> {
        self.receiver.recv().expect("this holds a sender")
    }

    pub fn next_within(&self, timeout: Duration) -> Result<Option<Event>, QuorumError> {
        match self.receiver.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => Ok(None),
            Ok(event) => event.map(Some),
        }
    }
}
