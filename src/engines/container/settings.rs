//! What a lineup entry says of its container.

use crate::error::Result;
use crate::input::Document;
use crate::model::ContainerRuntime;
use crate::secrets;

/// abreast names the container, sets its program and stays attached to it.
const RESERVED_FLAGS: [&str; 4] = ["--name", "--entrypoint", "--detach", "-d"];

#[derive(Clone)]
pub struct ContainerSettings {
    pub image: String,
    /// None for the first that has the image.
    pub runtime: Option<ContainerRuntime>,
    /// Further flags for `docker run`.
    pub args: Vec<String>,
}

impl ContainerSettings {
    /// From the keys `image`, `container` and `container_args` of an `[[engine]]`. None if it has no image.
    pub fn from_keys(
        image: Option<String>,
        runtime: Option<ContainerRuntime>,
        args: Vec<String>,
        document: &Document,
        table: &str,
    ) -> Result<Option<ContainerSettings>> {
        // This remembers the keys among them, so that an error below does not quote one.
        secrets::redact_command(&args);
        let error_at = |key: &str, message: &str| document.error_at(&format!("{table}.{key}"), message);
        let Some(image) = image else {
            let key = runtime.map(|_| "container").or((!args.is_empty()).then_some("container_args"));
            let error = |key| error_at(key, &format!("`{key}` needs an `image`")).help("add image = \"NAME:TAG\"");
            return key.map_or(Ok(None), |key| Err(error(key)));
        };
        if image.is_empty() || image.starts_with('-') || image.contains(char::is_whitespace) {
            let error = error_at("image", "this is not the name of an image");
            return Err(error.help("write it like \"vllm/vllm-openai:latest\", and put flags in `container_args`"));
        }
        let mut flags = args.iter().filter_map(|word| word.split('=').next());
        if let Some(flag) = flags.find(|flag| RESERVED_FLAGS.contains(flag)) {
            let message =
                format!("`{flag}` cannot be given: abreast names the container, sets its program and stays attached");
            return Err(
                error_at("container_args", &message).help("remove it; `command` names the program in the image")
            );
        }
        Ok(Some(ContainerSettings { image, runtime, args }))
    }
}
