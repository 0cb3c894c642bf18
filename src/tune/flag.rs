//! One flag or variable of a space: its values, and which of them the user has.

use crate::engines::kind::Launch;
use crate::engines::{LaunchSettings, Tunable, VariedValue, without_flag};
use crate::model::{FlagRecord, Setting};

const LEFT_OUT: VariedValue = VariedValue::Present(false);

pub struct Flag {
    pub name: String,
    /// The user's own value comes last if it is not among those to try.
    pub values: Vec<VariedValue>,
    /// How many of the values are to be tried.
    pub listed: usize,
    /// The position of the user's own value.
    pub own: usize,
    /// None if the engine file does not know it.
    tunable: Option<Tunable>,
}

impl Flag {
    /// `given` is its value in the command that the user's own settings launch.
    pub fn new(name: &str, mut values: Vec<VariedValue>, given: Option<String>, tunable: Option<&Tunable>) -> Flag {
        let default = tunable.and_then(|tunable| tunable.default.clone());
        let own_spellings = match given {
            Some(text) if text == "true" && name.starts_with('-') => vec![VariedValue::Present(true)],
            Some(text) => vec![VariedValue::Text(text)],
            None => default.into_iter().chain([LEFT_OUT]).collect(),
        };
        let listed = values.len();
        let position = |own: &VariedValue| values.iter().position(|value| value.to_string() == own.to_string());
        let own = own_spellings.iter().find_map(position).unwrap_or(listed);
        if own == listed {
            values.push(own_spellings[0].clone());
        }
        Flag { name: name.to_owned(), values, listed, own, tunable: tunable.cloned() }
    }

    /// Makes the user's own value one of those to try.
    pub fn with_own_listed(self) -> Flag {
        Flag { listed: self.values.len(), ..self }
    }

    pub fn simulates(&self) -> Option<Setting> {
        self.tunable.as_ref()?.simulates
    }

    /// Whether it changes only what is put into a step, and not what such a step costs.
    pub fn is_scheduling(&self) -> bool {
        self.simulates().is_some_and(|setting| {
            !matches!(
                setting,
                Setting::MicroBatchTokens | Setting::BlockTokens | Setting::KvPool | Setting::PrefixCaching
            )
        })
    }

    /// The value that the engine then uses, as far as that is known.
    fn effective(&self, position: usize) -> &VariedValue {
        let default = self.tunable.as_ref().and_then(|tunable| tunable.default.as_ref());
        default.filter(|_| self.values[position] == LEFT_OUT).unwrap_or(&self.values[position])
    }

    pub fn is_left_out(&self, position: usize) -> bool {
        self.values[position] == LEFT_OUT
    }

    pub fn number(&self, position: usize) -> Option<f64> {
        self.effective(position).to_string().parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// The other values to try that have no number between them and this one.
    pub fn next_to(&self, position: usize) -> impl Iterator<Item = usize> {
        let is_next = move |other: &usize| {
            let Some((own, theirs)) = self.number(position).zip(self.number(*other)) else { return true };
            let is_between = |number: f64| own.min(theirs) < number && number < own.max(theirs);
            !(0..self.listed).filter_map(|at| self.number(at)).any(is_between)
        };
        (0..self.listed).filter(move |other| *other != position).filter(is_next)
    }

    /// As in `--parallel 8`, `--kv-unified left out` or `OMP_NUM_THREADS=2`.
    pub fn text(&self, position: usize) -> String {
        match &self.values[position] {
            VariedValue::Present(false) => format!("{} left out", self.name),
            VariedValue::Present(true) => self.name.clone(),
            value if self.name.starts_with('-') => format!("{} {value}", self.name),
            value => format!("{}={value}", self.name),
        }
    }

    pub fn apply(&self, position: usize, launch: &Launch, settings: &mut LaunchSettings) {
        set(&self.name, &self.values[position], launch, settings);
    }

    pub fn record(&self, has_simulator: bool) -> FlagRecord {
        FlagRecord {
            flag: self.name.clone(),
            values: self.values[..self.listed].iter().map(VariedValue::to_string).collect(),
            own: self.values[self.own].to_string(),
            is_simulated: has_simulator && self.is_scheduling(),
            changes_answers: self.tunable.as_ref().is_some_and(|tunable| tunable.changes_answers),
        }
    }
}

/// Replaces whatever `settings` have for a flag or a variable.
pub fn set(name: &str, value: &VariedValue, launch: &Launch, settings: &mut LaunchSettings) {
    if !name.starts_with('-') {
        settings.env.remove(name);
        settings.env.extend((*value != LEFT_OUT).then(|| (name.to_owned(), value.to_string())));
        return;
    }
    let dashed = name.replace('_', "-");
    let spellings = launch.spellings_of(&dashed);
    settings.args = without_flag(&settings.args, &spellings);
    for [_, opposite] in launch.opposites.iter().filter(|[flag, _]| spellings.contains(&flag.as_str())) {
        settings.args = without_flag(&settings.args, &[opposite]);
    }
    match value {
        VariedValue::Present(false) => {}
        VariedValue::Present(true) => settings.args.push(name.to_owned()),
        value => settings.args.extend([name.to_owned(), value.to_string()]),
    }
}
