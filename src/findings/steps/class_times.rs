//! The time of forward passes, divided among classes of operators.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::model::OperatorClass;
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClassTimes {
    classes: [Nanos; OperatorClass::ALL.len()],
    /// In the forward pass and in no operator: building the graph, or the Python between operators.
    pub between_operators: Nanos,
}

/// A request's time in the model, by the stage that it was in. Each adds up to the time of that stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ForwardTime {
    pub prefill: ClassTimes,
    pub decode: ClassTimes,
    pub behind_prefill: ClassTimes,
}

impl ClassTimes {
    pub fn of(&self, class: OperatorClass) -> Nanos {
        self.classes[class as usize]
    }

    pub fn count(&mut self, class: OperatorClass, time: Nanos) {
        self.classes[class as usize] = self.of(class) + time;
    }

    pub fn in_operators(&self) -> Nanos {
        self.classes.iter().fold(Nanos::ZERO, |sum, time| sum + *time)
    }

    pub fn total(&self) -> Nanos {
        self.in_operators() + self.between_operators
    }

    pub fn add(&mut self, other: &ClassTimes) {
        for class in OperatorClass::ALL {
            self.count(class, other.of(class));
        }
        self.between_operators = self.between_operators + other.between_operators;
    }

    /// The same shares of another total.
    pub fn scaled_to(&self, total: Nanos) -> ClassTimes {
        let factor = total.as_secs() / self.total().max(Nanos(1)).as_secs();
        let classes = self.classes.map(|time| Nanos((time.0 as f64 * factor) as i64));
        let scaled = ClassTimes { classes, between_operators: Nanos::ZERO };
        ClassTimes { between_operators: total - scaled.in_operators(), ..scaled }
    }
}

impl Serialize for ClassTimes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut times = serializer.serialize_map(None)?;
        for class in OperatorClass::ALL {
            times.serialize_entry(class.name(), &self.of(class))?;
        }
        times.serialize_entry("between_operators", &self.between_operators)?;
        times.end()
    }
}

impl ForwardTime {
    pub fn add(&mut self, other: &ForwardTime) {
        self.prefill.add(&other.prefill);
        self.decode.add(&other.decode);
        self.behind_prefill.add(&other.behind_prefill);
    }

    pub fn total(&self) -> ClassTimes {
        let mut total = self.prefill;
        total.add(&self.decode);
        total.add(&self.behind_prefill);
        total
    }
}
