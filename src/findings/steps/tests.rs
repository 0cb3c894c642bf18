//! Steps, on a pass whose spans and operators are planted.
