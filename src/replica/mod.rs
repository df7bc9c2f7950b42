//! The rules of one partition's replica, as state machines with no clock and no I/O.

pub mod epochs;
pub mod follower;
pub mod leader;
pub mod outcomes;
pub mod pace;
pub mod producers;
pub mod rewind;
