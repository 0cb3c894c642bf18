//! The engines of a predicted run: each of the source's, with each combination of `--with`.

use super::fit::Fit;
use super::settings::{self, Assignment};
use super::source::SourceEngine;
use crate::error::{Error, Result};
use crate::model::{
    Capacity, EngineRecord, EntryRecord, ErrorKind, KnownError, KvPool, LevelRecord, SchedulerKind, ServerSettings,
    Setting,
};
use crate::simulator::End;
use crate::workload::Workload;

pub struct Variant<'a> {
    pub name: String,
    pub source: &'a SourceEngine,
    /// With its position among the fits.
    pub fit: (usize, &'a Fit),
    with: &'a [Assignment],
}

impl<'a> Variant<'a> {
    /// Only the settings that differ between the variants of an engine are in their names.
    pub fn all(sources: &'a [SourceEngine], fits: &'a [Fit], with: &'a [Vec<Assignment>]) -> Result<Vec<Variant<'a>>> {
        for Assignment { setting, .. } in &with[0] {
            if !sources.iter().any(|source| setting.applies_to(source.settings.scheduler)) {
                let error = Error::input(format!("no engine of the source has the setting `{}`", setting.key()));
                return Err(error.help("docs/predicting.md lists the settings of each scheduler"));
            }
        }
        let mut variants: Vec<Variant> = Vec::new();
        for (number, (source, fit)) in sources.iter().zip(fits).enumerate() {
            for combination in with {
                let differs = |assignment: &&Assignment| {
                    assignment.setting.applies_to(source.settings.scheduler)
                        && with.iter().any(|other| !other.contains(assignment))
                };
                let labels = combination.iter().filter(differs).map(Assignment::label);
                let name = [source.record.name.clone()].into_iter().chain(labels).collect::<Vec<_>>().join(" ");
                if variants.iter().all(|variant| variant.name != name) {
                    variants.push(Variant { name, source, fit: (number, fit), with: combination });
                }
            }
        }
        Ok(variants)
    }

    /// What the source's engine had at this level, or would be launched with for it.
    pub fn source_settings(&self, level: &LevelRecord, workload: &Workload, is_own_workload: bool) -> ServerSettings {
        let passes = || {
            self.source
                .passes
                .iter()
                .filter(|_| is_own_workload)
                .filter_map(|pass| Some((pass.level.as_ref()?, pass.settings)))
        };
        let same_level = passes().find(|((_, label), _)| *label == level.label);
        let same_case = || passes().find(|((case, _), _)| *case == level.case);
        let mut settings = same_level.or_else(same_case).map_or(self.source.settings, |(_, settings)| settings);
        if !self.source.record.launches.is_empty() {
            let cache = &workload.cache;
            settings.kv_tokens = cache.kv_tokens.map_or(settings.kv_tokens, u64::from);
            if settings.scheduler == SchedulerKind::Slots {
                settings.slots = cache.slots.unwrap_or(settings.slots);
                settings.kv_pool = cache.kv_pool.unwrap_or(settings.kv_pool);
            }
        }
        settings
    }

    pub fn settings(&self, source_settings: ServerSettings) -> Result<ServerSettings> {
        let settings = settings::applied(source_settings, self.with);
        settings::check(&settings).map_err(|error| error.about(&self.name))?;
        Ok(settings)
    }

    /// Those of the source that `--with` does not replace.
    pub fn assumed(&self) -> Vec<Setting> {
        let is_given =
            |setting: &Setting| self.with.iter().any(|given| given.setting == *setting && given.is_absolute());
        self.source.assumed.iter().copied().filter(|setting| !is_given(setting)).collect()
    }

    /// `price_per_hour` is that of one replica.
    pub fn record(&self, price_per_hour: Option<f64>) -> EngineRecord {
        let source = &self.source.record;
        let settings = settings::applied(self.source.settings, self.with);
        let mut guide = source.guide.clone();
        for (end, kind) in [(End::KvFull, ErrorKind::KvExhausted), (End::TooLong, ErrorKind::TooLong)] {
            let remedy = "raise kv_tokens, or lower slots, with --with".to_owned();
            guide.errors.extend(end.error().map(|message| KnownError { contains: message.into(), kind, remedy }));
        }
        let mut facts = source.facts.clone();
        facts.retain(|name, _| {
            ["version", "precision", "weight_bits", "kv_precision", "v_precision", "parameters"]
                .contains(&name.as_str())
        });
        facts.insert("batch_tokens".into(), settings.batch_tokens.to_string());
        facts.insert("prefix_caching".into(), settings.prefix_caching.to_string());
        facts.insert("slots".into(), settings.slots.to_string());
        facts.insert("kv_tokens".into(), settings.pool_tokens().to_string());
        facts.insert("kv_unified".into(), (settings.kv_pool == KvPool::Unified).to_string());
        facts.insert("block_tokens".into(), settings.block_tokens.to_string());
        facts.insert("routing".into(), settings.routing.name().into());
        facts.insert("replicas".into(), settings.replicas.to_string());
        EngineRecord {
            name: self.name.clone(),
            kind: source.kind.clone(),
            simulated: true,
            model: source.model.clone(),
            facts,
            capacity: Capacity::default(),
            exact_lengths: true,
            guide,
            entry: Some(EntryRecord {
                price_per_hour: price_per_hour.map(|price| price * f64::from(settings.replicas)),
                ..EntryRecord::default()
            }),
            ..EngineRecord::default()
        }
    }
}
