//! Reads the value of a flag from an engine's command line.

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
