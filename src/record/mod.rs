//! A pass-through that makes a recording.
