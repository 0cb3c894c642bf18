//! The end of a tuning, however it came: its folder gets a run's tables, the report and `tuned.toml`.

use super::search::nothing_works;
use super::state::State;
use super::tuner::Tuner;
use super::{final_round, lineup_file};
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::findings::tuning::Conclusion;
use crate::model::{Caveat, Manifest, MetricRow, PassRow, RequestRow, Status};
use crate::report;
use crate::runner::{FinishedRun, set_status};
use crate::tables::{self, Folder, StoredRow, TokenRow};
use crate::text::listed;

/// `played` is how the search and the final round ended.
pub fn publish(mut tuner: Tuner, played: Result<()>) -> Result<FinishedRun> {
    let error = played.err();
    let tuning = &mut tuner.state.tuning;
    if tuning.final_round.is_none() && error.as_ref().is_none_or(|error| error.exit != Exit::Interrupted) {
        tuning.needed_budget_ns.get_or_insert(tuning.budget_ns.times(2.0));
    }
    tuner.store()?;
    let Some(source) = source(&tuner) else {
        if error.as_ref().is_some_and(|error| error.exit == Exit::Interrupted) {
            tuner.say("No trial has a result yet. Add --resume to go on.");
        }
        return Err(error.unwrap_or_else(|| nothing_works(&tuner)));
    };
    let folder = &tuner.folder;
    for name in [PassRow::FILE, RequestRow::FILE, TokenRow::FILE, MetricRow::FILE] {
        folder.write(name, |file| std::io::copy(&mut std::fs::File::open(source.path.join(name))?, file).map(drop))?;
    }
    let mut manifest = source.read_manifest()?;
    manifest.tuning = Some(tuner.state.tuning.clone());
    if manifest.status == Status::Complete {
        set_status(&mut manifest, error.as_ref());
    }
    folder.write_manifest(&manifest)?;
    let conclusion = write_lineup(&tuner, &mut manifest)?;
    folder.write_manifest(&manifest)?;
    let findings = report::derive(folder, tables::open(folder)?)?;
    if error.is_none() && conclusion != Conclusion::Unproven {
        State::remove(folder);
    }
    Ok(FinishedRun { findings, error })
}

/// The final round if it has a whole pass, and else the leader's trial.
fn source(tuner: &Tuner) -> Option<Folder> {
    let has_pass =
        |folder: &Folder| tables::read_all::<PassRow>(folder).is_ok_and(|all| all.iter().any(|it| it.complete));
    let final_round = Folder::open(&tuner.path_of(final_round::FOLDER)).ok().filter(has_pass);
    final_round.or_else(|| Folder::open(&tuner.path_of(tuner.state.tuning.leader?)).ok())
}

fn write_lineup(tuner: &Tuner, manifest: &mut Manifest) -> Result<Conclusion> {
    let findings = Findings::of(tables::open(&tuner.folder)?)?;
    let missing = || Error::input("no setting is left to recommend");
    let tuned = findings.tuned().ok_or_else(missing)?;
    let trial = tuner.state.tuning.trial(tuned.trial).ok_or_else(missing)?;
    let configured = tuner.spaces[trial.space].configure(&trial.choice).ok_or_else(missing)?;
    let what = match tuned.conclusion {
        Conclusion::Gain | Conclusion::OwnFailed => "The best settings",
        Conclusion::Keep => "Your own settings, since no other was better beyond noise",
        Conclusion::Unproven => "The best settings so far, which are not proven",
    };
    let comment = format!("{what}, for {} {}.", tuner.plan.experiment, tuner.state.tuning.at_load());
    let path = tuner.folder.path.join(lineup_file::FILE);
    let lineup = lineup_file::text(&configured.lineup, &comment).map_err(|cause| Error::file("write", &path, cause))?;
    tuner.folder.write(lineup_file::FILE, |file| file.write_all(lineup.text.as_bytes()))?;
    if !lineup.withheld.is_empty() {
        manifest.caveats.push(Caveat {
            message: format!(
                "{} lacks {}, since a run folder holds no keys, and no variables but settings",
                lineup_file::FILE,
                listed(&lineup.withheld)
            ),
            remedy: "copy that from your own lineup".into(),
        });
    }
    Ok(tuned.conclusion)
}
