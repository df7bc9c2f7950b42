//! Executors, lanes, sockets, files and helper threads.
//!
//! This is the only importer of glommio, and the home of `unsafe`.

mod ballast;
mod barrier;
mod budget;
mod clocks;
mod executor;
pub mod file;
pub mod lanes;
pub mod machine;
mod notify;
pub mod oneshot;
mod pool;
mod scheduling;
mod slices;
mod socket;
mod tcp;
mod throttle;

pub use ballast::{Ballast, with_room};
pub use budget::{Budget, Permit};
pub use clocks::{monotonic_us, now, process_cpu_us, take_busy_us, thread_cpu_us, wall_ms};
pub use executor::{Alarm, ShardThread, StartError, Task, run_now, sleep, spawn, timeout};
pub use notify::{Notify, Turn, Turns};
pub use pool::Pool;
pub use slices::{yield_at_step, yield_if_needed};
pub use socket::Socket;
pub use tcp::TcpFigures;
pub use throttle::LogThrottle;
