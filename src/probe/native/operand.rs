//! Where a native function keeps a number, as an engine file says it: `arg1`, `arg2[0]`, `result[0][8]`.

use std::fmt;
use std::str::FromStr;

/// The limits and codes of `struct operand` in preload.h.
const MAX_OFFSETS: usize = 4;
const RESULT: i8 = 6;

/// A 32-bit integer. Each offset is added to the pointer so far, and what lies there is loaded.
#[derive(Debug, PartialEq)]
pub struct Operand {
    base: i8,
    offsets: Vec<u16>,
}

impl Operand {
    pub const NONE: Operand = Operand { base: -1, offsets: Vec::new() };

    fn parse(text: &str) -> Option<Operand> {
        let mut parts = text.split('[');
        let base = match parts.next()? {
            "result" => RESULT,
            argument => argument.strip_prefix("arg")?.parse().ok().filter(|number| (0..RESULT).contains(number))?,
        };
        let offsets: Vec<u16> = parts.map(|part| part.strip_suffix(']')?.parse().ok()).collect::<Option<_>>()?;
        (offsets.len() <= MAX_OFFSETS).then_some(Operand { base, offsets })
    }
}

impl FromStr for Operand {
    type Err = String;

    fn from_str(text: &str) -> Result<Operand, String> {
        Operand::parse(text).ok_or_else(|| {
            format!("`{text}` is not `arg0` to `arg5` or `result`, with up to {MAX_OFFSETS} offsets as in `arg1[0][8]`")
        })
    }
}

/// As the plan has it: the base, the number of offsets, and four offsets.
impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.base, self.offsets.len())?;
        (0..MAX_OFFSETS).try_for_each(|step| write!(f, " {}", self.offsets.get(step).unwrap_or(&0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operands_reach_the_library_as_six_numbers() {
        for (text, expected) in [("arg1", "1 0 0 0 0 0"), ("result[0][8]", "6 2 0 8 0 0")] {
            assert_eq!(text.parse::<Operand>().unwrap().to_string(), expected);
        }
        for text in ["", "arg6", "arg-1", "arg1[", "arg1[x]", "arg1[0]x", "arg1[0][0][0][0][0]"] {
            assert!(text.parse::<Operand>().is_err(), "{text}");
        }
    }
}
