//! Reads the fields of a binary record, one after another.

pub struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    pub fn take<const N: usize, T>(&mut self, decode: fn([u8; N]) -> T) -> Option<T> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(decode(*bytes))
    }
}
