//! What a node counts, and the figures that it makes of that.

pub mod figures;
