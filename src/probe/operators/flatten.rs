//! Makes operators that do not overlap from a PyTorch profile, in which modules and operators nest.
//!
//! The outermost event that has a rule is one operator, with all that it calls. On a GPU the operators are the kernels.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::layers;
use super::rules::{Classifier, MODULE, Reading};
use super::torch::Event;
use super::work::Work;
use crate::model::{Operator, OperatorClass, Span};
use crate::time::Nanos;

/// Events that are nested deeper than this are not looked at.
const MAX_DEPTH: usize = 64;

/// An operator, and whether it is the one that runs once in its layer.
type Row = (Operator, bool);

pub fn operators(events: &[Event], batch: &Span, classifier: &Classifier) -> Vec<Operator> {
    let mut flattener = Flattener { batch, classifier, rows: Vec::new() };
    let host = host_events(events);
    for tree in trees(&host) {
        flattener.add(tree, None, 0);
    }
    let has_kernels = events.iter().any(|event| event.on_device);
    let rows = if has_kernels { kernels(events, &host, &flattener.rows, classifier) } else { flattener.rows };
    let marks: Vec<usize> = (0..rows.len()).filter(|position| rows[*position].1).collect();
    let mut operators: Vec<Operator> = rows.into_iter().map(|(operator, _)| operator).collect();
    if operators.iter().all(|operator| operator.layer.is_none()) {
        layers::count(&mut operators, &marks);
    }
    operators
}

/// Those of the thread that ran the model, each before the ones inside it.
fn host_events(events: &[Event]) -> Vec<&Event> {
    let mut host: Vec<&Event> = events.iter().filter(|event| !event.on_device && event.launched_by == 0).collect();
    let mut counts: HashMap<u64, usize> = HashMap::new();
    host.iter().for_each(|event| *counts.entry(event.thread).or_default() += 1);
    let busiest = counts.into_iter().max_by_key(|(thread, count)| (*count, *thread)).map(|(thread, _)| thread);
    host.retain(|event| Some(event.thread) == busiest);
    host.sort_by_key(|event| (event.start, Reverse(event.end)));
    host
}

/// Each outermost event, followed by all that are inside it.
fn trees<'a>(mut events: &'a [&'a Event]) -> impl Iterator<Item = &'a [&'a Event]> {
    std::iter::from_fn(move || {
        let (root, later) = events.split_first()?;
        events.split_off(..=later.partition_point(|event| event.start < root.end))
    })
}

struct Flattener<'a, 'rules> {
    batch: &'a Span,
    classifier: &'a Classifier<'rules>,
    rows: Vec<Row>,
}

impl<'rules> Flattener<'_, 'rules> {
    fn read(&self, event: &Event) -> Reading<'rules> {
        self.classifier.read(&event.name)
    }

    fn has_rule(&self, tree: &[&Event]) -> bool {
        tree.iter().any(|event| self.read(event).rule.is_some())
    }

    /// `layer` is that of the events around it. A module that all layers share has the first one's in its path.
    fn add(&mut self, tree: &[&Event], layer: Option<u32>, depth: usize) {
        let (root, inside) = (tree[0], &tree[1..]);
        let reading = self.read(root);
        let layer = layer.or(reading.layer);
        // The Python of a module that only calls others is between operators.
        if reading.rule.is_none() && root.name.starts_with(MODULE) && !inside.is_empty() && depth < MAX_DEPTH {
            return trees(inside).for_each(|child| self.add(child, layer, depth + 1));
        }
        let class = reading.class().unwrap_or_default();
        let is_whole = reading.rule.is_some_and(|rule| !rule.split) || !self.has_rule(inside) || depth >= MAX_DEPTH;
        if is_whole {
            return self.add_whole(tree, class, layer);
        }
        let mut reached = root.start;
        for child in trees(inside) {
            if self.has_rule(child) {
                self.push(short_name(root).into(), class, layer, (reached, child[0].start));
                self.add(child, layer, depth + 1);
                reached = child[0].end;
            }
        }
        self.push(short_name(root).into(), class, layer, (reached, root.end));
    }

    fn add_whole(&mut self, tree: &[&Event], class: OperatorClass, layer: Option<u32>) {
        let root = tree[0];
        // A linear layer's kernel says how it is quantized, and which library computes it.
        let called = tree[1..].iter().find(|event| self.read(event).class() == Some(OperatorClass::Matmul));
        let name = match called.filter(|_| root.name.starts_with(MODULE)) {
            Some(called) => format!("{} {}", short_name(root), short_name(called)),
            None => short_name(root).to_owned(),
        };
        let work = self.work(tree, class, 0);
        let is_mark = tree.iter().any(|event| self.read(event).is_once_per_layer);
        if let Some((operator, is_once_per_layer)) = self.push(name, class, layer, (root.start, root.end)) {
            *is_once_per_layer = is_mark;
            work.into_iter().for_each(|work| work.store_in(operator));
        }
    }

    fn push(
        &mut self,
        name: String,
        class: OperatorClass,
        layer: Option<u32>,
        time: (Nanos, Nanos),
    ) -> Option<&mut Row> {
        let (start_ns, end_ns) = time;
        if end_ns <= start_ns {
            return None;
        }
        self.rows.push((Operator { name: name.into(), class, layer, start_ns, end_ns, ..Operator::default() }, false));
        self.rows.last_mut()
    }

    /// The innermost events that have a formula know best.
    fn work(&self, tree: &[&Event], class: OperatorClass, depth: usize) -> Option<Work> {
        // What a copy calls only prepares its arguments.
        let children = trees(&tree[1..]).filter(|_| depth < MAX_DEPTH && class != OperatorClass::Copy);
        let inner = children.filter_map(|child| self.work(child, class, depth + 1)).reduce(Work::plus);
        let formula = self.read(tree[0]).formula.filter(|formula| formula.suits(class));
        let work = inner.or_else(|| tree[0].work(formula?, self.batch))?;
        let only_moves = matches!(class, OperatorClass::Copy | OperatorClass::KvCache | OperatorClass::Embedding);
        Some(if only_moves { Work { flops: 0.0, ..work } } else { work })
    }
}

/// A module's class, or an operator's name. A compiled graph has a hash in its name, which differs between runs.
fn short_name(event: &Event) -> &str {
    match event.name.strip_prefix(MODULE).or(event.name.strip_prefix("## Call ")) {
        Some(rest) => rest.split(' ').next().unwrap_or_default(),
        None => &event.name,
    }
}

/// Each kernel has the class and layer of the row that launched it. A CUDA graph launches many with no operator,
/// and those have only their names.
fn kernels(events: &[Event], host: &[&Event], host_rows: &[Row], classifier: &Classifier) -> Vec<Row> {
    let launch_times: HashMap<u64, Nanos> = host.iter().map(|event| (event.id, event.start)).collect();
    let launcher_of = |kernel: &Event| {
        let time = *launch_times.get(&kernel.launched_by).filter(|_| kernel.launched_by != 0)?;
        let position = host_rows.partition_point(|(row, _)| row.start_ns <= time).checked_sub(1)?;
        (time < host_rows[position].0.end_ns).then_some(position)
    };
    let mut kernels: Vec<&Event> = events.iter().filter(|event| event.on_device).collect();
    kernels.sort_by_key(|kernel| kernel.start);
    let mut longest: HashMap<usize, usize> = HashMap::new();
    let mut rows: Vec<Row> = Vec::new();
    for kernel in kernels {
        let reading = classifier.read(&kernel.name);
        let launcher = launcher_of(kernel);
        let host_row = launcher.map(|position| &host_rows[position].0);
        let operator = Operator {
            name: kernel.name.as_str().into(),
            class: reading.class().or(host_row.map(|row| row.class)).unwrap_or_default(),
            layer: host_row.and_then(|row| row.layer),
            start_ns: kernel.start,
            end_ns: kernel.end,
            ..Operator::default()
        };
        if let Some(launcher) = launcher.filter(|position| host_rows[*position].0.class == operator.class) {
            let best = longest.entry(launcher).or_insert(rows.len());
            if rows.get(*best).is_some_and(|(row, _)| row.duration() < operator.duration()) {
                *best = rows.len();
            }
        }
        rows.push((operator, reading.is_once_per_layer));
    }
    for (launcher, kernel) in longest {
        rows[kernel].0.flops = host_rows[launcher].0.flops;
        rows[kernel].0.bytes = host_rows[launcher].0.bytes;
    }
    rows
}
