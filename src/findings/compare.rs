//! The change between two runs.
