//! Keeps a repeated complaint from flooding the log.

use std::cell::Cell;

const WINDOW_MS: u64 = 10_000;
const LINES_PER_WINDOW: u32 = 10;

/// Lets ten lines through in ten seconds.
#[derive(Default)]
pub struct LogThrottle {
    window_ends_ms: Cell<u64>,
    lines: Cell<u32>,
    suppressed: Cell<u64>,
}

impl LogThrottle {
    /// If a line may be written now, gives what to add to it about the lines that were held back.
    pub fn admit(&self, monotonic_ms: u64) -> Option<String> {
        self.admit_up_to(LINES_PER_WINDOW, monotonic_ms)
    }

    /// Likewise, for lines of which ordinary use brings more than ten in ten seconds.
    pub fn admit_up_to(&self, lines_max: u32, monotonic_ms: u64) -> Option<String> {
        if monotonic_ms >= self.window_ends_ms.get() {
            self.window_ends_ms.set(monotonic_ms + WINDOW_MS);
            self.lines.set(0);
        }
        if self.lines.get() >= lines_max {
            self.suppressed.set(self.suppressed.get() + 1);
            return None;
        }
        self.lines.set(self.lines.get() + 1);
        Some(match self.suppressed.take() {
            0 => String::new(),
            count => format!(" ({count} more such lines were not logged)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_window_reports_what_was_held_back() {
        let throttle = LogThrottle::default();
        assert_eq!((0..25).filter_map(|ms| throttle.admit(ms)).count(), 10);
        assert_eq!(throttle.admit(WINDOW_MS).unwrap(), " (15 more such lines were not logged)");
        assert_eq!(throttle.admit(WINDOW_MS).unwrap(), "");
    }
}
