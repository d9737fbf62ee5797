pub mod bulk;
pub mod commits;
mod compacted;
pub mod conversations;
pub mod processes;
pub mod scaling;
pub mod steps;

use crate::report::{Figures, Unit};
use crate::support::median;

/// The median of each column of `rounds`.
fn medians(
    unit: Unit,
    names: impl IntoIterator<Item = &'static str>,
    rounds: &[Vec<f64>],
) -> Figures {
    let column = |(index, name)| (name, median(rounds.iter().map(|round| round[index])));
    let values = names.into_iter().enumerate().map(column);
    Figures { unit, values: values.filter(|(_, value)| value.is_finite()).collect() }
}
