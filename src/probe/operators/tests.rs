//! Operators from planted nodes and profiles, by the rules of the built-in engine files.
