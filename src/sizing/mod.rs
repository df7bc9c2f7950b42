//! The arithmetic and the measurement behind `ringway size`.

pub mod buffer;
pub mod measure;
pub mod partitions;
pub mod units;
