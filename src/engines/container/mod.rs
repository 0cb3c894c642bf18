//! Engines in containers: launched from a lineup's `image` under Docker or Podman, or by a `command` of the user's own.

mod client;
mod launch;
mod mounts;
mod own_command;
mod settings;

pub use client::ContainerHandle;
pub use launch::Container;
pub use own_command::{check_own_command, client_among, with_image_help};
pub use settings::ContainerSettings;
