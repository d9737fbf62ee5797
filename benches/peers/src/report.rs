//! The table, a row as soon as it is known, and the chart.

use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    PerSecond,
    Seconds,
    Bytes,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let (value, suffix) = match self {
            Unit::PerSecond if value >= 1e6 => (value / 1e6, "M/s"),
            Unit::PerSecond => (value / 1e3, "k/s"),
            Unit::Seconds if value < 1e-4 => (value * 1e6, " µs"),
            Unit::Seconds => (value * 1e3, " ms"),
            Unit::Bytes if value >= 1e5 => (value / 1048576.0, " MiB"),
            Unit::Bytes => (value, " B"),
        };
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        format!("{value:.decimals$}{suffix}")
    }

    /// How many times better `ours` is.
    fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if self == Unit::PerSecond { ours / theirs } else { theirs / ours }
    }
}

/// The first figure is keelog's.
pub struct Figures {
    pub unit: Unit,
    pub values: Vec<(&'static str, f64)>,
}

/// The ratio that was measured, what it is a ratio of, and whether it meets the target.
pub type Verdict = (f64, String, bool);

impl Figures {
    /// keelog against the best of those that `counts` admits, which it must beat `target` times.
    pub fn against(&self, target: f64, counts: impl Fn(&str) -> bool) -> Option<Verdict> {
        let others = self.values[1..].iter().filter(|(name, _)| counts(name));
        let ratios =
            others.map(|(name, value)| (self.unit.advantage(self.values[0].1, *value), name));
        let (ratio, name) = ratios.min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((ratio, format!("{ratio:.2}× {name} (≥ {target}×)"), ratio >= target))
    }

    pub fn against_peers(&self, target: f64) -> Option<Verdict> {
        self.against(target, |name| name != "floor")
    }

    pub fn against_floor(&self, target: f64) -> Option<Verdict> {
        self.against(target, |name| name == "floor")
    }

    /// keelog may cost at most `limit` times the second figure.
    pub fn within(&self, limit: f64) -> Option<Verdict> {
        let ratio = 1.0 / self.unit.advantage(self.values[0].1, self.values[1].1);
        Some((
            f64::NAN,
            format!("{ratio:.2}× the cost of {} (≤ {limit}×)", self.values[1].0),
            ratio <= limit,
        ))
    }

    pub fn at_most(&self, limit: f64) -> Option<Verdict> {
        Some((f64::NAN, format!("≤ {}", self.unit.show(limit)), self.values[0].1 <= limit))
    }
}

pub struct Report {
    bars: Vec<(String, f64)>,
}

impl Report {
    pub fn new() -> Self {
        println!("| Workload | keelog | Others | Result (target) |\n|---|---|---|---|");
        Report { bars: Vec::new() }
    }

    /// The first verdict goes into the chart, if it is against a peer or a floor.
    pub fn row(&mut self, title: &str, figures: &Figures, verdicts: &[Option<Verdict>]) {
        let show = |(name, value): &(&str, f64)| format!("{name} {}", figures.unit.show(*value));
        let others: Vec<_> = figures.values[1..].iter().map(show).collect();
        let judge = |(_, text, is_met): &Verdict| {
            format!("{text}: {}", if *is_met { "met" } else { "**missed**" })
        };
        let results: Vec<_> = verdicts.iter().flatten().map(judge).collect();
        println!(
            "| {title} | {} | {} | {} |",
            figures.unit.show(figures.values[0].1),
            others.join(", "),
            results.join("; ")
        );
        if let Some(Some((ratio, text, _))) =
            verdicts.first().filter(|it| it.as_ref().is_some_and(|it| it.0.is_finite()))
        {
            self.bars.push((format!("{title}: {}", text.split(" (").next().unwrap()), *ratio));
        }
    }

    pub fn draw(&self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let rows = self.bars.len() as f64;
        let area = SVGBackend::new(path, (1000, 110 + 32 * rows as u32)).into_drawing_area();
        area.fill(&WHITE)?;
        let most = self.bars.iter().map(|bar| bar.1).fold(4.0, f64::max) * 1.2;
        let least = self.bars.iter().map(|bar| bar.1).fold(0.5, f64::min) / 1.2;
        let mut chart = ChartBuilder::on(&area)
            .caption("keelog's speed over the best peer's or the floor's", ("sans-serif", 18))
            .margin(16)
            .margin_left(480)
            .x_label_area_size(30)
            .build_cartesian_2d((least..most).log_scale().base(2.0), 0.0..rows)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .x_label_formatter(&|x| format!("{x}×"))
            .label_style(("sans-serif", 15))
            .draw()?;
        let label = TextStyle::from(("sans-serif", 16)).pos(Pos::new(HPos::Right, VPos::Center));
        for (index, (title, ratio)) in self.bars.iter().enumerate() {
            let middle = rows - index as f64 - 0.5;
            let colour =
                if *ratio >= 1.0 { RGBColor(38, 110, 170) } else { RGBColor(215, 120, 40) };
            chart.draw_series([Rectangle::new(
                [(1.0, middle - 0.3), (*ratio, middle + 0.3)],
                colour.filled(),
            )])?;
            area.draw_text(title, &label, (470, chart.backend_coord(&(1.0, middle)).1))?;
        }
        Ok(area.present()?)
    }
}
