//! The rules of one partition's replica, as state machines with no clock and no I/O.

pub mod epochs;
pub mod outcomes;
pub mod producers;
