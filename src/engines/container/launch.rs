//! The `docker run` or `podman run` command that starts an engine from an image.

use std::collections::BTreeMap;
use std::path::Path;

use super::client::{Client, ContainerHandle, Image};
use super::mounts::{self, Mount};
use super::settings::ContainerSettings;
use crate::engines::variables::{KnownSettings, names_a_credential};
use crate::engines::{LaunchCommand, flag_value};
use crate::error::Result;
use crate::machine::VISIBLE_DEVICES;
use crate::model::ContainerRuntime;
use crate::time::{Nanos, monotonic};

/// On the host's network no proxy lies in a request's path, and the engine's loopback is abreast's. vLLM's processes
/// need more shared memory than a container's own 64 MB. An image's health check would call its default port.
const RUN: [&str; 6] = ["run", "--rm", "--pull=never", "--network=host", "--ipc=host", "--no-healthcheck"];

/// AMD's and Intel's GPUs, which need no toolkit.
const PLAIN_GPU_DEVICES: [&str; 2] = ["/dev/kfd", "/dev/dri"];

/// Variables that would change the client too if they were in its environment. A `_` at the end matches any suffix.
const READ_BY_THE_CLIENT: [&str; 9] =
    ["PATH", "HOME", "TMPDIR", "LD_", "DYLD_", "XDG_", "DOCKER_", "CONTAINER_", "CONTAINERS_"];

/// An image that is on this machine, and what its container will be given.
pub struct Container {
    client: Client,
    settings: ContainerSettings,
    image: Image,
    mounts: Vec<Mount>,
    /// For its devices and CPUs.
    flags: Vec<String>,
}

/// What the supervisor runs in place of the engine's own command.
pub struct ClientCommand {
    pub words: Vec<String>,
    /// Variables that the client passes on by their names, which keeps their values out of the list of processes.
    pub env: BTreeMap<String, String>,
    pub handle: ContainerHandle,
}

impl Container {
    /// Checks that the client and the image are there.
    pub fn new(settings: &ContainerSettings, cpus: Option<&[usize]>, wants_nvidia_gpus: bool) -> Result<Container> {
        let (client, image) = Client::with_image(settings.runtime, &settings.image)?;
        let mut flags = Vec::new();
        // Rootless Podman is seldom given the cpuset controller. Its container inherits the supervisor's CPUs.
        let is_rootless = client.runtime == ContainerRuntime::Podman && !rustix::process::geteuid().is_root();
        if let Some(cpus) = cpus.filter(|_| !is_rootless) {
            flags.push(format!("--cpuset-cpus={}", cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")));
        }
        if !names_devices(&settings.args) {
            // With all of them there, CUDA_VISIBLE_DEVICES numbers them as it does outside.
            flags.extend(wants_nvidia_gpus.then(|| match client.runtime {
                ContainerRuntime::Docker => "--gpus=all".to_owned(),
                ContainerRuntime::Podman => "--device=nvidia.com/gpu=all".to_owned(),
            }));
            let present = PLAIN_GPU_DEVICES.iter().filter(|device| Path::new(device).exists());
            flags.extend(present.map(|device| format!("--device={device}")));
        }
        Ok(Container { client, settings: settings.clone(), image, mounts: Vec::new(), flags })
    }

    /// Makes `command` the one to run inside, and mounts `model` if that is a file or a folder.
    pub fn adapt(&mut self, command: &mut LaunchCommand, model: Option<&str>) {
        // An entry point may hold a subcommand, as in `vllm serve`, so only the program's path is taken from it.
        if let Some(program) = command.program.first_mut() {
            let is_the_program = |word: &&String| Path::new(word).file_name().is_some_and(|name| *name == **program);
            if let Some(path) = self.image.entrypoint.iter().find(is_the_program) {
                program.clone_from(path);
            }
        }
        if let Ok(visible) = std::env::var(VISIBLE_DEVICES) {
            command.env.entry(VISIBLE_DEVICES.into()).or_insert(visible);
        }
        command.image_env = Some(self.image.env.clone());
        if let Some(model) = model.filter(|model| model.starts_with('/') && Path::new(model).exists()) {
            // A path with `..` in it may lead through a folder that the container does not have.
            let path = Path::new(model);
            let has_dots = mounts::without_dots(path) != path;
            let plain = path.parent().and_then(|folder| folder.canonicalize().ok()).filter(|_| has_dots);
            let plain = plain.zip(path.file_name()).map_or(path.to_owned(), |(folder, name)| folder.join(name));
            self.mounts.extend(mounts::of_model(&plain));
            command.args.iter_mut().for_each(|word| *word = word.replace(model, &plain.to_string_lossy()));
        }
    }

    pub fn mount_read_only(&mut self, path: &Path) {
        self.mounts.push(Mount::read_only(path));
    }

    pub fn mount_writable(&mut self, path: &Path) {
        self.mounts.push(Mount::writable(path));
    }

    /// Whether a program of this machine starts in the image, whose C library may be older or another.
    pub fn can_run(&self, program: &Path) -> bool {
        let Ok(mount) = Mount::read_only(program).flag() else { return false };
        let mut words: Vec<String> = RUN.map(str::to_owned).into();
        words.extend([mount, format!("--entrypoint={}", program.display())]);
        words.extend(self.settings.args.iter().cloned());
        words.extend([self.settings.image.clone(), "--version".into()]);
        self.client.output(&words).is_ok()
    }

    /// As in "podman, vllm/vllm-openai:v0.35.0 (3f2a9c1b7d4e)". The id tells two images with one name apart.
    pub fn describe(&self) -> String {
        let id: String = self.image.id.chars().take(12).collect();
        format!("{}, {} ({id})", self.client.runtime.program(), self.settings.image)
    }

    pub fn wrap(&self, command: &LaunchCommand, settings: &KnownSettings) -> Result<ClientCommand> {
        let Nanos(now) = monotonic();
        let name = format!("abreast-{}-{now:x}", std::process::id());
        let mut words = vec![self.client.runtime.program().to_owned()];
        words.extend(RUN.map(str::to_owned));
        words.extend(self.flags.iter().cloned());
        for mount in &self.mounts {
            words.push(mount.flag()?);
        }
        let mut env = BTreeMap::new();
        for (name, value) in &command.env {
            let is_named = |known: &&str| name == known || (known.ends_with('_') && name.starts_with(known));
            let would_change_client = READ_BY_THE_CLIENT.iter().any(is_named) && !names_a_credential(name);
            if settings.includes(name) || would_change_client {
                words.push(format!("--env={name}={value}"));
            } else {
                words.push(format!("--env={name}"));
                env.insert(name.clone(), value.clone());
            }
        }
        words.extend(self.settings.args.iter().cloned());
        let mut inside = command.words().into_iter();
        words.push(format!("--name={name}"));
        words.push(format!("--entrypoint={}", inside.next().unwrap_or_default()));
        words.push(self.settings.image.clone());
        words.extend(inside);
        Ok(ClientCommand { words, env, handle: ContainerHandle { client: self.client.clone(), name } })
    }
}

/// Whether the user's own flags choose the container's devices.
fn names_devices(args: &[String]) -> bool {
    flag_value(args, &["--gpus", "--device"]).is_some()
}
