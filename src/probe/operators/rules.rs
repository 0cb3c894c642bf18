//! The `[probes.operators]` table of an engine file: each operator's class and layer, by its name.

use std::cell::RefCell;
use std::collections::HashMap;

use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::OperatorClass;

/// abreast_operators.py names a module's call so, with its class and its path after it.
pub const MODULE: &str = "nn.Module ";

/// How to read the operators of sampled steps. Every pattern is a regular expression that is searched for in a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OperatorRules {
    /// The first group of the first pattern that matches is the layer.
    #[serde(default)]
    pub layer: Vec<String>,
    /// PyTorch: what runs once in each layer. Where no name has a layer, these are counted.
    pub once_per_layer: Option<String>,
    /// The first that matches decides. An operator that none matches is `other`.
    #[serde(rename = "rule")]
    pub rules: Vec<ClassRule>,
    /// PyTorch: what an operator's arguments are. The first that matches decides.
    #[serde(default)]
    pub shapes: Vec<ShapeRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClassRule {
    pub class: OperatorClass,
    pub names: Vec<String>,
    /// PyTorch: what runs inside it and has a rule gets its own rows. Otherwise it is one row with all that it calls.
    #[serde(default)]
    pub split: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ShapeRule {
    pub name: String,
    pub arguments: Formula,
}

/// The positions of an operator's arguments, from 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Formula {
    /// A matrix product, with weights of the shape [..., in, out].
    Product { input: usize, weights: usize },
    /// A matrix product whose weights have a layout of their own. If they are no argument, they have its input's type.
    PackedProduct { input: usize, output: usize, weights: Option<usize> },
    /// Products with some of the experts. Each of `weights` has the shape [experts, ...], and `choices` [tokens, k].
    Experts { weights: Vec<usize>, choices: usize },
    /// The query has the shape [tokens, heads, size], and the keys [any, heads, ...]. `window` is a number.
    Attention { query: usize, keys: usize, window: Option<usize> },
    /// A state-space scan. The state has the shape [sequences, ..., size].
    Scan { input: usize, state: usize },
    /// Rows that are looked up in a table.
    Rows { table: usize, indices: usize },
    /// Tensors that are read and written once, with one operation for each element.
    Stream(Vec<usize>),
    /// The same for its largest argument.
    Elementwise,
}

impl Formula {
    /// Whether it can stand for an operator of this class. A product's copies and biases alone would understate it.
    pub fn suits(&self, class: OperatorClass) -> bool {
        match self {
            Formula::Stream(_) | Formula::Elementwise => {
                !matches!(class, OperatorClass::Matmul | OperatorClass::Attention | OperatorClass::Embedding)
            }
            _ => true,
        }
    }
}

impl OperatorRules {
    pub fn validate(&self) -> Result<(), String> {
        Classifier::new(self).map(drop)
    }
}

/// What the rules say of one name.
#[derive(Clone, Copy, Default)]
pub struct Reading<'a> {
    pub rule: Option<&'a ClassRule>,
    pub layer: Option<u32>,
    pub is_once_per_layer: bool,
    pub formula: Option<&'a Formula>,
}

impl Reading<'_> {
    pub fn class(&self) -> Option<OperatorClass> {
        self.rule.map(|rule| rule.class)
    }
}

/// The rules, compiled. Every step has the same few names, so each is matched once.
pub struct Classifier<'a> {
    layers: Vec<Regex>,
    once_per_layer: Option<Regex>,
    classes: Vec<(Regex, &'a ClassRule)>,
    formulas: Vec<(Regex, &'a Formula)>,
    known: RefCell<HashMap<String, Reading<'a>>>,
}

impl<'a> Classifier<'a> {
    pub fn new(rules: &'a OperatorRules) -> Result<Classifier<'a>, String> {
        let compile = |pattern: &String| {
            Regex::new(pattern).map_err(|why| format!("operators: `{pattern}` is not a regular expression: {why}"))
        };
        let layers: Vec<Regex> = rules.layer.iter().map(compile).collect::<Result<_, _>>()?;
        if let Some(pattern) = layers.iter().find(|pattern| pattern.captures_len() < 2) {
            return Err(format!("operators: `{pattern}` in `layer` needs a group for the number, such as (\\d+)"));
        }
        let mut classes = Vec::new();
        for rule in &rules.rules {
            for name in &rule.names {
                classes.push((compile(name)?, rule));
            }
        }
        let formulas = rules.shapes.iter().map(|rule| Ok((compile(&rule.name)?, &rule.arguments)));
        Ok(Classifier {
            layers,
            once_per_layer: rules.once_per_layer.as_ref().map(compile).transpose()?,
            classes,
            formulas: formulas.collect::<Result<_, String>>()?,
            known: RefCell::default(),
        })
    }

    pub fn read(&self, name: &str) -> Reading<'a> {
        if let Some(reading) = self.known.borrow().get(name) {
            return *reading;
        }
        // A word from a kernel's name can be part of a model's, as `gemm` is of Gemma's.
        let applies = |(pattern, _): &&(Regex, _)| !name.starts_with(MODULE) || pattern.as_str().contains("Module");
        let reading = Reading {
            rule: first_match(self.classes.iter().filter(applies), name),
            layer: self.layers.iter().find_map(|pattern| pattern.captures(name)?.get(1)?.as_str().parse().ok()),
            is_once_per_layer: self.once_per_layer.as_ref().is_some_and(|pattern| pattern.is_match(name)),
            formula: first_match(self.formulas.iter(), name),
        };
        self.known.borrow_mut().insert(name.to_owned(), reading);
        reading
    }
}

fn first_match<'a, T: Copy + 'a>(mut rules: impl Iterator<Item = &'a (Regex, T)>, name: &str) -> Option<T> {
    rules.find(|(pattern, _)| pattern.is_match(name)).map(|(_, found)| *found)
}
