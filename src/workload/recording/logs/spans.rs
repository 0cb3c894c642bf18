//! The spans in a file of traces, each as one flat object: its own fields, its attributes and those of its resource.
//!
//! OTLP JSON, Jaeger's JSON, and the plain spans that the SDKs' console exporters and replay tools write are read.

use serde_json::{Value, json};

use super::values;
use crate::workload::recording::json::Object;

/// The lists in which spans are nested. Tempo calls its resources `batches`, and Jaeger its traces `data`.
const LISTS: [&str; 6] = ["resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "data", "spans"];

pub fn holds_spans(object: &Object) -> bool {
    let has = |key| values::has_key(object, key);
    let has_id = has("spanId") || values::has_key(&values::inner(object, &["context"]), "spanId");
    let is_span = has_id && (has("attributes") || has("tags")) && (has("startTime") || has("startTimeUnixNano"));
    is_span || has("resourceSpans") || values::objects(object, &LISTS).any(holds_spans)
}

pub fn flattened(mut object: Object) -> Vec<Object> {
    let Some(list) = values::take_objects(&mut object, &LISTS) else { return vec![flat_span(object)] };
    let resource = object.get_mut("resource").and_then(|resource| resource.get_mut("attributes"));
    let mut inherited = resource.map(|list| attributes(list.take())).unwrap_or_default();
    inherited.retain(|key, _| key == "service.name" || key.contains("session"));
    let mut spans: Vec<Object> = list.into_iter().flat_map(flattened).collect();
    for span in &mut spans {
        for (key, value) in &inherited {
            span.entry(key).or_insert_with(|| value.clone());
        }
    }
    spans
}

fn flat_span(mut span: Object) -> Object {
    // Jaeger names the parent in a list, and gives a duration in microseconds.
    let parent = values::objects(&span, &["references"]).next().and_then(|parent| values::get(parent, &["spanID"]));
    let parent = parent.map(|parent| ("parentSpanId".to_owned(), parent.clone()));
    span.extend(parent);
    let integer = |key| span.get(key).and_then(Value::as_i64);
    if let Some((start, duration)) = integer("startTime").zip(integer("duration")) {
        span.entry("endTime").or_insert(start.saturating_add(duration).into());
    }
    for key in ["context", "attributes", "tags"] {
        let inner = span.remove(key).map(attributes).unwrap_or_default();
        span.extend(inner);
    }
    span
}

/// An object, or a list of keys with values.
fn attributes(value: Value) -> Object {
    let pair = |mut pair: Value| {
        let value = pair.get_mut("value").map_or(Value::Null, |value| plain(value.take()));
        Some((pair["key"].as_str()?.to_owned(), value))
    };
    match value {
        Value::Object(object) => object,
        Value::Array(pairs) => pairs.into_iter().filter_map(pair).collect(),
        _ => Object::new(),
    }
}

/// OTLP wraps each value in an object that names its type.
fn plain(value: Value) -> Value {
    let Value::Object(wrapper) = value else { return value };
    let Some((kind, mut value)) = wrapper.into_iter().next() else { return Value::Null };
    match (kind.as_str(), value.get_mut("values").map(Value::take)) {
        ("arrayValue" | "array_value", Some(Value::Array(items))) => items.into_iter().map(plain).collect(),
        ("kvlistValue" | "kvlist_value", Some(pairs)) => json!(attributes(pairs)),
        _ => value,
    }
}
