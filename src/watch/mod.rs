//! A card for running servers.
