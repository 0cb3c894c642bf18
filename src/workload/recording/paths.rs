//! Column paths into JSON, such as `usage.prompt_tokens`, `choices[0].text` and `requests[].length`.
//!
//! A key may itself hold dots. A path that enters a list without an index gives one row for each item.

use std::collections::{HashSet, VecDeque};

use serde_json::Value;

use super::json::{Object, field};

const MAX_LISTED_PATHS: usize = 200;
const MAX_LISTED_DEPTH: usize = 4;

pub enum Found<'a> {
    Value(&'a Value),
    /// The path enters a list of this length, for which no item was chosen.
    List(usize),
    Nothing,
}

/// `items` chooses an item for each list that the path enters without an index, outermost first.
pub fn find<'a>(object: &'a Object, path: &str, items: &[usize]) -> Found<'a> {
    if let Some(value) = field(object, path) {
        return Found::Value(value);
    }
    for (end, _) in path.match_indices(['.', '[']) {
        match field(object, &path[..end]).map(|inner| descend(inner, &path[end..], items)) {
            None | Some(Found::Nothing) => {}
            Some(found) => return found,
        }
    }
    Found::Nothing
}

fn descend<'a>(value: &'a Value, rest: &str, items: &[usize]) -> Found<'a> {
    let rest = rest.strip_prefix('.').unwrap_or(rest);
    match value {
        Value::Null => Found::Nothing,
        _ if rest.is_empty() => Found::Value(value),
        Value::Object(object) => find(object, rest, items),
        Value::Array(list) => {
            let (index, rest) = split_index(rest);
            let (position, items) = match (index, items.split_first()) {
                (Some(from_end @ ..0), _) => (list.len().checked_add_signed(from_end), items),
                (Some(index), _) => (Some(index.unsigned_abs()), items),
                (None, Some((chosen, inner))) => (Some(*chosen), inner),
                (None, None) => return Found::List(list.len()),
            };
            let item = position.and_then(|position| list.get(position));
            item.map_or(Found::Nothing, |item| descend(item, rest, items))
        }
        _ => Found::Nothing,
    }
}

/// Takes `[2]`, `2`, `[-1]`, `[]` or `[*]` off the start of a path. The index is None where every item is meant.
fn split_index(path: &str) -> (Option<isize>, &str) {
    let bracketed = path.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (selector, rest) = bracketed.unwrap_or_else(|| path.split_at(path.find(['.', '[']).unwrap_or(path.len())));
    match selector.parse() {
        Ok(index) => (Some(index), rest),
        Err(_) if matches!(selector, "" | "*") => (None, rest),
        Err(_) => (None, path),
    }
}

/// The choice of items for each row that these paths give in one object.
pub fn rows(object: &Object, paths: &[&str]) -> Vec<Vec<usize>> {
    let mut rows = Vec::new();
    add_rows(object, paths, &mut Vec::new(), &mut rows);
    rows
}

fn add_rows(object: &Object, paths: &[&str], items: &mut Vec<usize>, rows: &mut Vec<Vec<usize>>) {
    let length = |path: &&str| if let Found::List(length) = find(object, path, items) { Some(length) } else { None };
    let Some(longest) = paths.iter().filter_map(length).max() else {
        rows.push(items.clone());
        return;
    };
    for item in 0..longest {
        items.push(item);
        add_rows(object, paths, items, rows);
        items.pop();
    }
}

/// Whether the path leads to a value in any of the object's rows.
pub fn is_present(object: &Object, path: &str) -> bool {
    rows(object, &[path]).iter().any(|items| matches!(find(object, path, items), Found::Value(_)))
}

/// Parses the strings of JSON that the path leads through, as databases and CSV files hold nested values.
pub fn unpack(object: &mut Object, path: &str) {
    for (key, value) in object {
        let Some((start, rest)) = path.split_at_checked(key.len()) else { continue };
        if start.eq_ignore_ascii_case(key) && rest.starts_with(['.', '[']) {
            unpack_value(value, rest);
        }
    }
}

fn unpack_value(value: &mut Value, rest: &str) {
    let rest = rest.strip_prefix('.').unwrap_or(rest);
    if rest.is_empty() {
        return;
    }
    if let Some(parsed) = value.as_str().and_then(|text| serde_json::from_str(text).ok()) {
        *value = parsed;
    }
    match value {
        Value::Object(object) => unpack(object, rest),
        Value::Array(list) => list.iter_mut().for_each(|item| unpack_value(item, split_index(rest).1)),
        _ => {}
    }
}

/// The paths that the objects have, shallow ones first. Of those with the same `key`, only the first is kept.
pub fn listed(objects: &[Object], key: impl Fn(&str) -> String) -> Vec<String> {
    let mut paths = Vec::new();
    let mut seen = HashSet::new();
    let mut keys = HashSet::new();
    let mut pending: VecDeque<_> = objects.iter().map(|object| (String::new(), 1, object)).collect();
    while let Some((prefix, depth, object)) = pending.pop_front() {
        for (name, value) in object {
            let path = format!("{prefix}{name}");
            let inner = match value {
                Value::Object(inner) => Some((format!("{path}."), inner)),
                Value::Array(list) => {
                    list.first().and_then(Value::as_object).map(|inner| (format!("{path}[]."), inner))
                }
                _ => None,
            };
            if let Some((prefix, inner)) = inner.filter(|_| depth < MAX_LISTED_DEPTH) {
                pending.push_back((prefix, depth + 1, inner));
            }
            if seen.insert(path.clone()) && keys.insert(key(&path)) {
                paths.push(path);
            }
            if paths.len() == MAX_LISTED_PATHS {
                return paths;
            }
        }
    }
    paths
}
