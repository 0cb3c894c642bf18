//! `abreast generate`: the files that follow from the code, for shells, `man` and editors.

use clap::{Command, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;
use schemars::JsonSchema;

use super::output::{Done, print};
use crate::engines::LineupFile;
use crate::engines::kind::Kind;
use crate::error::{Error, Exit, Result};
use crate::workload::Workload;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to print
    #[arg(value_enum)]
    what: What,
}

#[derive(Clone, Copy, ValueEnum)]
enum What {
    /// Completions for Bash
    Bash,
    /// Completions for Zsh
    Zsh,
    /// Completions for fish
    Fish,
    /// The man page
    Man,
    /// The JSON Schema of workload files
    WorkloadSchema,
    /// The JSON Schema of lineups
    LineupSchema,
    /// The JSON Schema of engine files
    EngineSchema,
}

/// `command` is abreast's whole command line.
pub fn main(arguments: &Arguments, command: Command) -> Result<Done> {
    print(&match arguments.what {
        What::Bash => completions(Shell::Bash, command),
        What::Zsh => completions(Shell::Zsh, command),
        What::Fish => completions(Shell::Fish, command),
        What::Man => man_page(command).map_err(|cause| Error::input(format!("cannot write the man page: {cause}")))?,
        What::WorkloadSchema => schema::<Workload>(),
        What::LineupSchema => schema::<LineupFile>(),
        What::EngineSchema => schema::<Kind>(),
    });
    Ok(Exit::Done.into())
}

fn completions(shell: Shell, mut command: Command) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// One page, with a section for each command.
fn man_page(command: Command) -> std::io::Result<String> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let (top, mut page) = (Man::new(command.clone()), Vec::new());
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    top.render_options_section(&mut page)?;
    let notes = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let mut page = format!("{}.SH NOTES\n{notes}\n", String::from_utf8_lossy(&page));
    for command in command.get_subcommands().filter(|command| !command.is_hide_set()) {
        page += &man_section(command)?;
    }
    Ok(page)
}

fn man_section(command: &Command) -> std::io::Result<String> {
    let is_everywhere = |arg: &clap::Arg| arg.is_global_set() || arg.get_id() == "help";
    let man = Man::new(command.clone().mut_args(|arg| if is_everywhere(&arg) { arg.hide(true) } else { arg }));
    let mut text = Vec::new();
    man.render_description_section(&mut text)?;
    man.render_synopsis_section(&mut text)?;
    man.render_options_section(&mut text)?;
    let body = String::from_utf8_lossy(&text).replace(".SH DESCRIPTION\n", "").replace(".SH SYNOPSIS\n", ".PP\n");
    let title = command.get_name().to_uppercase();
    Ok(format!(".SH \"ABREAST {title}\"\n{}", body.replace(".SH OPTIONS\n", "").replace("\n.SH ", "\n.SS ")))
}

/// In draft 7, which the editors' TOML plug-ins read.
fn schema<T: JsonSchema>() -> String {
    let schema = schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<T>();
    format!("{:#}\n", schema.as_value())
}
