//! Reads the nodes that ggml.c wrote, and makes operators of them.
//!
//! The file is a series of records of 376 bytes, in the machine's byte order. A record with no op ends a step, and
//! has the step's times.
//!
//! | Part | Fields |
//! |---|---|
//! | Record | i64 start, end, graph; the op in 24 bytes; its name and its first source's, in 64 each; 5 shapes |
//! | Shape | i64 elements in 4 dimensions; i64 bytes. The result's comes first. All 0 for what is absent or unread |

use super::layers;
use super::rules::Classifier;
use super::work::{AttentionLoad, Work, share_of_experts};
use crate::model::{Operator, OperatorClass, Span};
use crate::probe::fields::Fields;
use crate::time::Nanos;

const RECORD_BYTES: usize = 376;

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub start: Nanos,
    pub end: Nanos,
    /// A large batch is computed as several graphs, one for each micro-batch.
    pub graph: i64,
    pub op: String,
    pub name: String,
    pub source_name: String,
    pub result: Shape,
    pub sources: [Shape; 4],
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub elements: [f64; 4],
    pub bytes: f64,
}

impl Shape {
    fn count(&self) -> f64 {
        self.elements.iter().product()
    }

    fn bytes_per_element(&self) -> f64 {
        self.bytes / self.count()
    }
}

/// Each step's start and end, with its nodes.
pub fn parse(bytes: &[u8]) -> Vec<(Nanos, Nanos, Vec<Node>)> {
    let mut steps = Vec::new();
    let mut nodes: Vec<Node> = Vec::new();
    for node in bytes.chunks_exact(RECORD_BYTES).filter_map(node) {
        if node.op.is_empty() {
            nodes.retain(|earlier| earlier.start >= node.start);
            steps.push((node.start, node.end, std::mem::take(&mut nodes)));
        } else {
            nodes.push(node);
        }
    }
    steps
}

fn node(record: &[u8]) -> Option<Node> {
    let mut fields = Fields(record);
    Some(Node {
        start: Nanos(fields.take(i64::from_ne_bytes)?),
        end: Nanos(fields.take(i64::from_ne_bytes)?),
        graph: fields.take(i64::from_ne_bytes)?,
        op: fields.take(text::<24>)?,
        name: fields.take(text::<64>)?,
        source_name: fields.take(text::<64>)?,
        result: shape(&mut fields)?,
        sources: [shape(&mut fields)?, shape(&mut fields)?, shape(&mut fields)?, shape(&mut fields)?],
    })
}

fn text<const N: usize>(bytes: [u8; N]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn shape(fields: &mut Fields) -> Option<Shape> {
    let mut number = || fields.take(i64::from_ne_bytes).map(|number| number as f64);
    Some(Shape { elements: [number()?, number()?, number()?, number()?], bytes: number()? })
}

pub fn operators(nodes: &[Node], batch: &Span, classifier: &Classifier) -> Vec<Operator> {
    let mut operators = Vec::new();
    for graph in nodes.chunk_by(|a, b| a.graph == b.graph) {
        let first = operators.len();
        operators.extend(graph.iter().map(|node| operator(node, batch, classifier)));
        layers::fill_gaps(&mut operators[first..]);
    }
    operators
}

fn operator(node: &Node, batch: &Span, classifier: &Classifier) -> Operator {
    let reading = classifier.read(&format!("{} {} < {}", node.op, node.name, node.source_name));
    let mut operator = Operator {
        name: format!("{} {}", node.op, label(node)).trim_end().into(),
        class: reading.class().unwrap_or_default(),
        layer: reading.layer,
        start_ns: node.start,
        end_ns: node.end,
        ..Operator::default()
    };
    if let Some(work) = work(node, operator.class, batch).filter(|_| node.result.count() > 0.0) {
        work.store_in(&mut operator);
    }
    operator
}

/// A node's name without its layer and without notes such as `(view)`, so that it is the same in every layer.
/// One that the model gave no name is known by its weights, if it has any.
fn label(node: &Node) -> &str {
    let is_given = |name: &&str| !name.is_empty() && !name.starts_with("node_") && !name.starts_with("leaf_");
    let weights = node.source_name.strip_suffix(".weight").and_then(|name| name.rsplit('.').next());
    let Some(name) = node.name.split(' ').next().filter(is_given) else { return weights.unwrap_or_default() };
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    stem.strip_suffix('-').or(stem.strip_suffix("_l")).filter(|_| stem != name).unwrap_or(name)
}

/// By ggml's definitions of its ops.
fn work(node: &Node, class: OperatorClass, batch: &Span) -> Option<Work> {
    let Node { result, sources: [first, second, third, _], .. } = node;
    let all_bytes = result.bytes + node.sources.iter().map(|source| source.bytes).sum::<f64>();
    let product = 2.0 * first.elements[0] * result.count();
    let (flops, bytes) = match node.op.as_str() {
        "MUL_MAT" => (product, all_bytes),
        "MUL_MAT_ID" => {
            let unread = 1.0 - share_of_experts(first.elements[2], third.elements[0], third.elements[1]);
            (product, all_bytes - unread * first.bytes)
        }
        "FLASH_ATTN_EXT" => return flash_attention(node, batch),
        "SSM_CONV" => (2.0 * second.elements[0] * result.count(), all_bytes),
        "SSM_SCAN" => {
            let state_bytes = first.bytes / first.elements[3] * second.elements[3];
            return Some(Work::of_scan(second.count(), first.elements[0], second.bytes, state_bytes));
        }
        // Only the rows that they take or set are touched, and not the whole table or cache.
        "GET_ROWS" => (0.0, result.bytes + result.count() * first.bytes_per_element()),
        "SET_ROWS" => (0.0, first.bytes + first.count() * result.bytes_per_element()),
        "CPY" | "CONT" | "DUP" => (0.0, first.bytes + result.bytes),
        "CONCAT" => (0.0, all_bytes),
        "SOFT_MAX" => (result.count(), all_bytes),
        // Another recurrent op is given the states of all sequences, and reads only some.
        _ if matches!(class, OperatorClass::Attention | OperatorClass::Other) => return None,
        _ => (result.count().max(first.count()), all_bytes),
    };
    Some(Work { flops, bytes })
}

/// It skips the keys that its mask hides, so its shapes give only an upper limit.
fn flash_attention(node: &Node, batch: &Span) -> Option<Work> {
    let Node { result, sources: [query, keys, values, _], .. } = node;
    let [key_size, tokens, heads, sequences] = query.elements;
    let load = AttentionLoad::of(batch, keys.elements[1])?;
    let share_of_step = (tokens * sequences / load.queries).min(1.0);
    let cached_keys = keys.elements[1] * keys.elements[3];
    let share_of_cache = (load.keys / cached_keys).min(1.0);
    Some(Work {
        flops: 2.0 * (key_size + values.elements[0]) * heads * load.pairs * share_of_step,
        bytes: query.bytes + result.bytes + (keys.bytes + values.bytes) * share_of_cache,
    })
}
