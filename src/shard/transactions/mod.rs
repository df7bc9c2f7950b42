//! What passes between a transaction's coordinator and the leaders of its partitions, on this node or another.

mod couriers;
mod markers;
mod verification;

pub(super) use self::couriers::Couriers;
pub use self::markers::{MARKER_WAIT_MS, Mark};
pub(super) use self::verification::Held;
