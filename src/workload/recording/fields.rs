//! The fields of a row, and the names of their columns in each format.

use super::settings::{ColumnNames, Settings};
use crate::error::Error;
use crate::model::{Format, TimeUnit, Tokens};
use crate::text::{closest, listed};

#[derive(Clone, Copy, PartialEq)]
pub enum RowField {
    Time,
    Input,
    Output,
    Session,
    Hashes,
    Id,
    Parent,
    Delay,
    Text,
    Messages,
    BlockTokens,
    Tools,
    System,
    MessageMode,
    FirstToken,
    LastToken,
}
use RowField::*;

pub const FIELD_COUNT: usize = LastToken as usize + 1;

pub struct KnownFormat {
    pub format: Format,
    /// The first `identifying` names identify the format.
    pub names: &'static [(RowField, &'static str)],
    pub identifying: usize,
    pub time_unit: Option<TimeUnit>,
    pub block_tokens: Tokens,
}

#[rustfmt::skip]
pub const KNOWN_FORMATS: [KnownFormat; 8] = [
    KnownFormat { format: Format::Azure, identifying: 2, time_unit: None, block_tokens: 512,
        names: &[(Input, "contexttokens"), (Output, "generatedtokens"), (Time, "timestamp")] },
    KnownFormat { format: Format::Burstgpt, identifying: 2, time_unit: Some(TimeUnit::S), block_tokens: 512,
        names: &[(Input, "requesttokens"), (Output, "responsetokens"), (Time, "timestamp"), (Session, "sessionid")] },
    KnownFormat { format: Format::Vidur, identifying: 2, time_unit: Some(TimeUnit::S), block_tokens: 512,
        names: &[(Input, "numprefilltokens"), (Output, "numdecodetokens"), (Time, "arrivedat")] },
    KnownFormat { format: Format::Bailian, identifying: 4, time_unit: Some(TimeUnit::S), block_tokens: 16,
        names: &[(Id, "chatid"), (Parent, "parentchatid"), (Input, "inputlength"), (Output, "outputlength"),
            (Time, "timestamp"), (Hashes, "hashids")] },
    KnownFormat { format: Format::Abreast, identifying: 3, time_unit: Some(TimeUnit::Ms), block_tokens: 16,
        names: &[(BlockTokens, "blocktokens"), (Time, "timems"), (Input, "inputtokens"), (Output, "outputtokens"),
            (Hashes, "hashids"), (Session, "session"), (Id, "id"), (Parent, "parent"), (Delay, "delayms"),
            (Messages, "messages"), (Text, "prompt"), (Tools, "tools")] },
    KnownFormat { format: Format::Mooncake, identifying: 1, time_unit: Some(TimeUnit::Ms), block_tokens: 512,
        names: &[(Output, "outputlength"), (Input, "inputlength"), (Time, "timestamp"), (Hashes, "hashids"),
            (Session, "sessionid"), (Delay, "delay"), (Text, "textinput"), (Messages, "messages"), (Tools, "tools"),
            (System, "system"), (MessageMode, "messagemode")] },
    KnownFormat { format: Format::Timed, identifying: 3, time_unit: Some(TimeUnit::S), block_tokens: 512,
        names: &[(Time, "arrivals"), (Input, "inputtokens"), (Output, "outputtokens"), (FirstToken, "firsttokens"),
            (LastToken, "lasttokens")] },
    KnownFormat { format: Format::Aibrix, identifying: 2, time_unit: Some(TimeUnit::Ms), block_tokens: 512,
        names: &[(Input, "promptlength"), (Output, "outputlength"), (Time, "timestamp"), (Text, "prompt"),
            (Session, "sessionid")] },
];

/// A name without its letter case, spaces and punctuation.
pub fn normalized(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// What data sets of prompts call the answer's length.
pub const OUTPUT_NAMES: [&str; 10] = [
    "outputtokens",
    "outputtokenscount",
    "outputlen",
    "outputlength",
    "expectedoutputlen",
    "numoutputtokens",
    "completiontokens",
    "generatedtokens",
    "responsetokens",
    "maxnewtokens",
];

/// What they call the prompt's.
pub const INPUT_NAMES: [&str; 5] =
    ["prompttokens", "prompttokenscount", "inputtokenscount", "promptlen", "promptlength"];

pub fn named_columns(settings: &Settings) -> Vec<(RowField, &str)> {
    let ColumnNames { time, input, output, session, hash_ids, text, first_token, last_token } = &settings.columns;
    let named = [
        (Time, time),
        (Input, input),
        (Output, output),
        (Session, session),
        (Hashes, hash_ids),
        (Text, text),
        (FirstToken, first_token),
        (LastToken, last_token),
    ];
    named.into_iter().filter_map(|(field, name)| Some((field, name.as_deref()?))).collect()
}

/// Why no layout was found for a file with this header.
pub fn unknown_format_error(settings: &Settings, header: &[String]) -> Error {
    let shown = header.iter().take(30).map(|name| format!("`{}`", crate::text::clipped(name, 60)));
    let column_list = format!("its columns are {}", listed(shown));
    let absent = named_columns(settings)
        .into_iter()
        .find(|(_, name)| header.iter().all(|column| normalized(column) != normalized(name)));
    match absent {
        Some((_, name)) => {
            let guess =
                closest(name, header.iter().map(String::as_str)).map(|guess| format!("did you mean `{guess}`?"));
            Error::file("read", &settings.path, format!("it has no column `{name}`")).help(guess.unwrap_or(column_list))
        }
        None => {
            let column_like = |words: &[&str]| {
                let has_any = |name: &str, words: &[&str]| words.iter().any(|word| normalized(name).contains(word));
                let mut alike = header.iter().filter(|name| has_any(name, words));
                let first = alike.clone().next();
                let count = alike.find(|name| !words.contains(&"time") && has_any(name, &["token", "len", "size"]));
                count.or(first).map_or("NAME", String::as_str)
            };
            let settings_line = [
                ("input", column_like(&["input", "prompt", "context", "prefill"])),
                ("output", column_like(&["output", "completion", "generated", "response", "decode"])),
                ("time", column_like(&["time", "date", "arriv", "start", "created"])),
            ]
            .map(|(key, name)| ["--set".to_owned(), format!("recording.columns.{key}={name}")]);
            Error::file("read", &settings.path, format!("it is in no known format; {column_list}"))
                .help(format!("name them: {}", crate::text::shell_line(settings_line.as_flattened())))
        }
    }
}
