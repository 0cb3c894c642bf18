//! How a level's requests are cut into sections, whose figures are nearly independent and so give an interval.

const MIN_REPEATS: usize = 3;
const MAX_SECTIONS: usize = 10;

/// Few sections are long ones, and a section must be much longer than a queue's busy periods.
const QUARTERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sections {
    /// Each of this many repeats is a section. Beyond ten, consecutive repeats share one.
    Repeats(usize),
    /// The repeats are laid end to end and cut into quarters.
    Quarters,
    /// A section is the same quarter of every repeat, because all repeats had the same arrivals.
    QuarterOfEachRepeat,
}

impl Sections {
    pub fn for_repeats(repeats: usize) -> Sections {
        if repeats >= MIN_REPEATS { Sections::Repeats(repeats) } else { Sections::Quarters }
    }

    pub fn count(self) -> usize {
        match self {
            Sections::Repeats(repeats) => repeats.min(MAX_SECTIONS),
            Sections::Quarters | Sections::QuarterOfEachRepeat => QUARTERS,
        }
    }

    /// The section of a moment that lies `progress` (from 0 to 1) into the pass at `position` among `passes`.
    pub fn index(self, position: usize, passes: usize, progress: f64) -> usize {
        let index = match self {
            Sections::Repeats(_) => position * self.count() / passes,
            Sections::Quarters => ((position as f64 + progress) * QUARTERS as f64 / passes as f64) as usize,
            Sections::QuarterOfEachRepeat => (progress * QUARTERS as f64) as usize,
        };
        index.min(self.count() - 1)
    }
}
