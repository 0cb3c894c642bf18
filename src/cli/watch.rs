//! `abreast watch`.

use super::output::{Done, print, try_print};
use crate::error::{Error, Exit, Result};
use crate::interrupt::Interrupt;
use crate::report::render::panel::Panel;
use crate::time::{Nanos, Period, unix};
use crate::watch::{Watch, dashboard};

const MIN_INTERVAL: Nanos = Nanos::millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// A running engine. Its kind and its model are detected
    #[arg(required = true, value_name = "[NAME=]URL")]
    engines: Vec<String>,
    /// Print one line of JSON for each reading
    #[arg(long)]
    json: bool,
    /// The time between readings
    #[arg(long, default_value = "1s", value_name = "DURATION")]
    interval: Period,
    /// Stop after this many readings; rates need two [default: until Ctrl-C]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    access: super::engines::Access,
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { engines, json, interval: Period(interval), count, access } = arguments;
    if interval < MIN_INTERVAL {
        let error = Error::input(format!("an --interval of {interval} would be a load of its own"));
        return Err(error.help(format!("the shortest is {MIN_INTERVAL}")));
    }
    let lineup = access.attach(&engines)?;
    let mut watch = Watch::begin(&lineup, Interrupt::install())?;
    let watched = match Panel::on_stdout() {
        _ if json => watch.follow(interval, count, |statuses| {
            try_print(&format!("{}\n", serde_json::json!({"unix_ns": unix(), "engines": statuses})))
        }),
        None => watch.follow(interval, count, |statuses| try_print(&(dashboard::render(statuses) + "\n"))),
        Some(panel) => {
            let watched = watch.follow(interval, count, |statuses| {
                panel.draw(&dashboard::render(statuses));
                true
            });
            // The last dashboard stays on the screen, whole.
            panel.clear();
            print(&dashboard::render(&watch.statuses()));
            watched
        }
    };
    watched.map(|()| Exit::Done.into())
}
