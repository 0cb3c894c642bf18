//! Adds up a model's tensors: how many weights it has, and how many of them one token reads.

/// How generating one token uses a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TensorUse {
    Whole,
    /// Only if the router chooses that expert.
    Expert,
    /// A table of which one row is read.
    Lookup,
    /// It is no part of the language model, as a vision tower is, or it repeats another tensor.
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// For each token.
    pub used: u64,
    pub total: u64,
}

impl Experts {
    pub fn new(used: Option<u64>, total: Option<u64>) -> Option<Experts> {
        let (used, total) = used.zip(total)?;
        (1..=total).contains(&used).then_some(Experts { used, total })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    pub parameters: u64,
    pub bytes: u64,
}

impl Size {
    fn plus(self, other: Size) -> Size {
        Size {
            parameters: self.parameters.saturating_add(other.parameters),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    pub parameters: u64,
    whole: Size,
    experts: Size,
}

impl Sizes {
    pub fn add(&mut self, tensor_use: TensorUse, size: Size) {
        match tensor_use {
            TensorUse::Whole => self.whole = self.whole.plus(size),
            TensorUse::Expert => self.experts = self.experts.plus(size),
            TensorUse::Lookup => {}
            TensorUse::None => return,
        }
        self.parameters = self.parameters.saturating_add(size.parameters);
    }

    /// What one token reads. None if there are experts, and it is not known how many are chosen.
    pub fn active(&self, experts: Option<Experts>) -> Option<Size> {
        if self.experts.bytes == 0 {
            return Some(self.whole);
        }
        let Experts { used, total } = experts?;
        let chosen = |amount: u64| (amount / total).saturating_mul(used);
        Some(self.whole.plus(Size { parameters: chosen(self.experts.parameters), bytes: chosen(self.experts.bytes) }))
    }
}
