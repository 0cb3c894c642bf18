//! Reads a flag of an engine's command line, or takes it out.

use crate::text::flags_with_values;

/// The last value given, as `--flag value` or `--flag=value`. Engines read `_` in a flag as `-`.
pub fn flag_value(args: &[String], spellings: &[&str]) -> Option<String> {
    for (position, word) in args.iter().enumerate().rev() {
        let (flag, joined) = word.split_once('=').map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
        if spellings.contains(&flag.replace('_', "-").as_str()) {
            let is_value = |next: &&str| !next.starts_with('-') || next.parse::<f64>().is_ok();
            let next = args.get(position + 1).map(String::as_str).filter(is_value);
            return Some(joined.or(next).unwrap_or("true").to_owned());
        }
    }
    None
}

/// `args` without every use of a flag, and without its values.
pub fn without_flag(args: &[String], spellings: &[&str]) -> Vec<String> {
    let is_other = |words: &&[String]| flag_value(&words[..1], spellings).is_none();
    flags_with_values(args).filter(is_other).flatten().cloned().collect()
}
