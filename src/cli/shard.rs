//! The flags that split a run over machines, and the Slurm and Kubernetes variables that can replace them.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::model::Shard;
use crate::time::Nanos;

const MAX_SHARDS: u32 = 4096;

#[derive(clap::Args)]
#[command(next_help_heading = "Shards")]
pub struct Sharding {
    /// Send part I of N, counted from 0. Under srun both are known; in a Kubernetes Indexed Job give N alone
    #[arg(long, value_name = "I/N")]
    shard: Option<String>,
    /// When all shards begin: seconds since 1970, or as in 2026-01-31T12:00:00Z. It also decides the salt
    #[arg(long, value_name = "TIME", env = "ABREAST_START", value_parser = unix_time)]
    pub start: Option<Nanos>,
}

impl Sharding {
    /// Tasks of a cluster all have the same command, so each takes a folder of its own inside `out`.
    pub fn resolve(&self, out: Option<PathBuf>) -> Result<(Option<Shard>, Option<PathBuf>)> {
        let shard = find(self.shard.as_deref(), |name| std::env::var(name).ok())?.filter(|shard| shard.count > 1);
        let Some(Shard { index, count }) = shard else { return Ok((None, out)) };
        if self.start.is_none() {
            let error = Error::input(format!("this is shard {index} of {count}, and shards need an agreed start"));
            return Err(error.help(
                "give each the same --start, such as --start $(($(date +%s) + 60)); --shard 0/1 sends the whole plan",
            ));
        }
        let is_named = self.shard.as_ref().is_some_and(|shard| shard.contains('/'));
        Ok((shard, out.map(|out| if is_named { out } else { out.join(format!("shard-{index}")) })))
    }
}

/// A batch script has SLURM_NTASKS too, but runs once. Only the tasks of a step have SLURM_STEP_NUM_TASKS.
fn find(flag: Option<&str>, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Shard>> {
    let in_step = variable("SLURM_PROCID").zip(variable("SLURM_STEP_NUM_TASKS"));
    let in_job = variable("JOB_COMPLETION_INDEX");
    let (index, count) = match (flag.map(|flag| flag.split_once('/').ok_or(flag)), in_step, in_job) {
        (Some(Ok((index, count))), ..) => (index.to_owned(), count.to_owned()),
        (Some(Err(count)), _, Some(index)) | (Some(Err(count)), Some((index, _)), _) => (index, count.to_owned()),
        (Some(Err(count)), ..) => {
            let error = Error::input(format!("--shard {count} does not say which part to send"));
            return Err(error.help("write it as I/N, such as --shard 0/4"));
        }
        (None, Some(step), _) => step,
        (None, None, Some(index)) => {
            let error =
                Error::input(format!("this is pod {index} of an Indexed Job, and Kubernetes does not say of how many"));
            return Err(error.help("add --shard N with the Job's completions; --shard 0/1 sends the whole plan"));
        }
        (None, None, None) => return Ok(None),
    };
    match (index.trim().parse(), count.trim().parse()) {
        (Ok(index), Ok(count @ ..=MAX_SHARDS)) if index < count => Ok(Some(Shard { index, count })),
        _ => Err(Error::input(format!("there is no shard {index} of {count}"))
            .help(format!("I counts from 0 to N − 1, and N is at most {MAX_SHARDS}"))),
    }
}

fn unix_time(text: &str) -> std::result::Result<Nanos, String> {
    let seconds = text.parse().ok().filter(|seconds| (1e9..9e9).contains(seconds)).map(Nanos::from_secs);
    let stamp = || i64::try_from(text.parse::<jiff::Timestamp>().ok()?.as_nanosecond()).ok().map(Nanos);
    seconds
        .or_else(stamp)
        .ok_or_else(|| "write seconds since 1970, or a time with its zone, as in 2026-01-31T12:00:00Z".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(flag: Option<&str>, variables: &[(&str, &str)]) -> std::result::Result<Option<(u32, u32)>, String> {
        let variable =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| (*value).to_owned());
        find(flag, variable)
            .map(|shard| shard.map(|shard| (shard.index, shard.count)))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_task_of_a_step_is_a_shard_and_a_batch_script_is_not() {
        let (task, script) =
            ([("SLURM_PROCID", "2"), ("SLURM_STEP_NUM_TASKS", "4")], [("SLURM_PROCID", "0"), ("SLURM_NTASKS", "4")]);
        assert_eq!(
            [found(None, &task), found(None, &script), found(Some("0/1"), &task)],
            [Ok(Some((2, 4))), Ok(None), Ok(Some((0, 1)))]
        );
    }

    #[test]
    fn a_pod_needs_the_count_and_no_index_lies_beyond_it() {
        let pod = [("JOB_COMPLETION_INDEX", "3")];
        assert_eq!(found(Some("4"), &pod), Ok(Some((3, 4))));
        assert!(
            [found(None, &pod), found(Some("3"), &pod), found(Some("4/4"), &[]), found(Some("4"), &[])]
                .iter()
                .all(|found| found.is_err())
        );
    }
}
