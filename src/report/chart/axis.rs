//! An axis: its range, its round numbers, and where a value falls on it.

use maud::{Markup, html};

use super::marks::{across, tenth, text_width};
use crate::text::figure;

/// As many labels as a phone has room for.
const MAX_TICKS: usize = 6;

/// The width of a chart on a phone, with its margins.
const PHONE: f64 = 320.0;

/// Values further apart than this factor go on a logarithmic scale, where one is allowed.
const WIDE_RANGE: f64 = 40.0;

#[derive(Clone, Debug)]
pub struct Axis {
    name: String,
    unit: String,
    is_log: bool,
    range: (f64, f64),
    ticks: Vec<f64>,
}

impl Axis {
    /// From zero to a round number.
    pub fn linear(name: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> Axis {
        let high = bounds(values).map_or(1.0, |(_, high)| high);
        let step = round_step(high);
        let steps = (high / step - 1e-9).ceil().max(1.0);
        let ticks = (0..=steps as usize).map(|tick| tick as f64 * step).collect();
        Axis { name: name.into(), unit: unit.into(), is_log: false, range: (0.0, steps * step), ticks }
    }

    /// From zero to exactly `end`.
    pub fn until(name: &str, unit: &str, end: f64) -> Axis {
        let mut axis = Axis::linear(name, unit, [end]);
        if end > 0.0 {
            axis.range.1 = end;
            axis.ticks.retain(|tick| *tick <= end);
        }
        axis
    }

    /// Linear, unless most values would then be too close to zero to read. A logarithmic scale cannot show zero.
    pub fn fitting(name: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> Axis {
        let values: Vec<f64> = values.into_iter().collect();
        match bounds(values.iter().copied()) {
            Some((low, high)) if high / low > WIDE_RANGE && !values.contains(&0.0) => {
                Axis::log(name, unit, (low, high))
            }
            _ => Axis::linear(name, unit, values),
        }
    }

    pub fn logarithmic(name: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> Axis {
        Axis::log(name, unit, bounds(values).unwrap_or((1.0, 10.0)))
    }

    /// Logarithmic and around 1, so that half and double are equally far from it.
    pub fn ratio(name: &str, values: impl IntoIterator<Item = f64>) -> Axis {
        Axis::log(name, "×", bounds(values.into_iter().chain([0.8, 1.25])).unwrap_or((0.8, 1.25)))
    }

    /// Labelled at the values themselves, such as numbers of users.
    pub fn of_steps(name: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> Axis {
        let mut steps: Vec<f64> = values.into_iter().filter(|value| value.is_finite()).collect();
        steps.sort_by(f64::total_cmp);
        steps.dedup();
        let (low, high) = (steps.first().copied().unwrap_or(0.0), steps.last().copied().unwrap_or(1.0));
        let gaps: Vec<f64> = steps.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let is_log = low > 0.0 && gaps.last().zip(gaps.first()).is_some_and(|(last, first)| *last > 1.9 * first);
        let range = match is_log {
            true => (low / (high / low).powf(0.05), high * (high / low).powf(0.05)),
            false => (low - (high - low).max(1e-9) * 0.05, high + (high - low).max(1e-9) * 0.05),
        };
        let mut axis = Axis { name: name.into(), unit: unit.into(), is_log, range, ticks: Vec::new() };
        for step in steps.into_iter().rev() {
            let room = (text_width(&figure(high)) + 10.0) / (PHONE - 60.0);
            if axis.ticks.last().is_none_or(|later| axis.at(*later) - axis.at(step) >= room) {
                axis.ticks.push(step);
            }
        }
        axis
    }

    /// It ends just outside its values, and is labelled at the finest round numbers that leave room.
    fn log(name: &str, unit: &str, (low, high): (f64, f64)) -> Axis {
        let slack = (high / low).powf(0.06);
        let range = (low / slack, high * slack);
        let ladders: [&[f64]; 5] = [
            &[1.0, 1.2, 1.5, 2.0, 3.0, 4.0, 5.0, 6.5, 8.0],
            &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            &[1.0, 2.0, 5.0],
            &[1.0, 3.0],
            &[1.0],
        ];
        let rungs = |ladder: &[f64]| -> Vec<f64> {
            let decades = range.0.log10().floor() as i32..=range.1.log10().ceil() as i32;
            let all = decades.flat_map(|power| ladder.iter().map(move |rung| rung * 10_f64.powi(power)));
            all.filter(|rung| (range.0..=range.1).contains(rung)).collect()
        };
        let ticks = ladders.into_iter().map(rungs).find(|ticks| ticks.len() <= MAX_TICKS).unwrap_or(rungs(&[1.0]));
        let ticks = ticks.iter().copied().step_by(ticks.len().div_ceil(MAX_TICKS).max(1)).collect();
        Axis { name: name.into(), unit: unit.into(), is_log: true, range, ticks }
    }

    /// From 0 at its start to 1 at its end. What lies outside stands at the edge.
    pub(super) fn at(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_log { value.ln() } else { value };
        let share = (scaled(value) - scaled(self.range.0)) / (scaled(self.range.1) - scaled(self.range.0));
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }

    pub(super) fn holds(&self, value: f64) -> bool {
        (self.range.0..=self.range.1).contains(&value)
    }

    /// "TTFT (ms)".
    pub(super) fn heading(&self) -> String {
        if self.unit.is_empty() { self.name.clone() } else { format!("{} ({})", self.name, self.unit) }
    }

    fn label(&self) -> String {
        self.heading() + if self.is_log { ", log scale" } else { "" }
    }

    /// "12.3 ms".
    pub(super) fn quantity(&self, value: f64) -> String {
        match self.unit.as_str() {
            "" => format!("{}: {}", self.name, figure(value)),
            "%" | "×" => figure(value) + &self.unit,
            unit => format!("{} {unit}", figure(value)),
        }
    }

    /// The room that its numbers need beside a plot.
    pub(super) fn margin(&self) -> f64 {
        self.ticks.iter().map(|tick| text_width(&figure(*tick))).fold(22.0, f64::max) + 10.0
    }

    /// Along the foot of a plot, with lines up to `top` if that is above it. Where the numbers would touch on a phone,
    /// every other one is marked for the page to drop there.
    pub(super) fn horizontal(&self, top: f64, foot: f64, margins: f64) -> Markup {
        let is_tight =
            |pair: &[f64]| (self.at(pair[1]) - self.at(pair[0])).abs() * (PHONE - margins) < self.margin() - 6.0;
        let is_crowded = self.ticks.windows(2).any(is_tight);
        html! {
            @for (position, tick) in self.ticks.iter().enumerate() {
                @let x = across(self.at(*tick));
                line.grid x1=(x) x2=(x) y1=(tenth(top)) y2=(tenth(foot + 4.0)) {}
                text.middle.spare[is_crowded && position % 2 == 1] x=(x) y=(tenth(foot + 18.0)) { (figure(*tick)) }
            }
            text.middle x="50%" y=(tenth(foot + 36.0)) { (self.label()) }
        }
    }

    /// Up the side of a plot, with its name level above it.
    pub(super) fn vertical(&self, top: f64, foot: f64, margin: f64) -> Markup {
        html! {
            text x=(-margin) y=(tenth(top - 14.0)) { (self.label()) }
            @for tick in &self.ticks {
                @let y = tenth(self.height_of(*tick, top, foot));
                line.grid x2="100%" y1=(y) y2=(y) {}
                text.end x="-8" y=(tenth(y + 4.0)) { (figure(*tick)) }
            }
            line.rule x2="100%" y1=(tenth(foot)) y2=(tenth(foot)) {}
        }
    }

    pub(super) fn height_of(&self, value: f64, top: f64, foot: f64) -> f64 {
        foot - self.at(value) * (foot - top)
    }
}

/// Of the values that a logarithm can take, within what a label can show.
fn bounds(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let usable = values.into_iter().filter(|value| *value > 0.0).map(|value| value.clamp(1e-5, 1e18));
    usable.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

fn round_step(high: f64) -> f64 {
    let least = high / (MAX_TICKS - 1) as f64;
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 2.5, 5.0].into_iter().map(|step| step * power).find(|step| *step >= least).unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ticks_are_round_numbers() {
        assert_eq!(Axis::linear("", "", [3.0, 730.0]).ticks, [0.0, 200.0, 400.0, 600.0, 800.0]);
        assert_eq!(Axis::fitting("", "", [12.0, 7_000.0]).ticks, [10.0, 100.0, 1_000.0, 10_000.0]);
        assert_eq!(
            Vec::from_iter(Axis::ratio("", [0.6, 3.5]).ticks.into_iter().map(figure)),
            ["0.7", "1", "1.5", "2", "3"]
        );
    }

    #[test]
    fn zero_is_never_drawn_as_a_small_number() {
        assert_eq!(Axis::fitting("", "", [0.0, 1.0, 100.0]).ticks, [0.0, 20.0, 40.0, 60.0, 80.0, 100.0]);
    }

    #[test]
    fn doubling_users_stand_equally_far_apart() {
        let axis = Axis::of_steps("Users", "", [1.0, 2.0, 4.0, 8.0]);
        assert!(((axis.at(2.0) - axis.at(1.0)) - (axis.at(8.0) - axis.at(4.0))).abs() < 1e-9);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_axis_holds_its_values_with_few_ticks(values in prop::collection::vec((-4.0..12.0).prop_map(|power: f64| 10_f64.powf(power)), 1..6)) {
            for axis in [Axis::fitting("", "", values.clone()), Axis::ratio("", values.clone())] {
                prop_assert!((2..=MAX_TICKS).contains(&axis.ticks.len()), "{axis:?}");
                prop_assert!(values.iter().all(|value| axis.holds(value / 1.000_01)));
            }
        }

        #[test]
        fn no_value_puts_a_mark_outside_the_plot(values in prop::collection::vec(prop::num::f64::ANY, 0..4), value in prop::num::f64::ANY) {
            let kinds = [Axis::linear("", "", values.clone()), Axis::fitting("", "", values.clone()), Axis::ratio("", values.clone()), Axis::of_steps("", "", values), Axis::until("", "", value)];
            for axis in kinds {
                prop_assert!((0.0..=1.0).contains(&axis.at(value)) && axis.ticks.len() < 20);
            }
        }
    }
}
