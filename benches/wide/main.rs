//! Times each feature through each interface, on inputs of many shapes, each at one size and at
//! ten times that. Arguments choose shapes by name.

mod features;
mod headlines;
mod interfaces;
mod shapes;
#[path = "../support/mod.rs"]
mod support;
mod tasks;

use features::FEATURES;
use interfaces::{Cost, INTERFACES};
use keelog::Log;
use shapes::Shape;

/// Below this, a figure is mostly the noise of starting up, and its growth says nothing.
const LEAST_SECONDS: f64 = 0.002;

fn cell(small: Cost, large: Cost) -> String {
    let growth = |small: f64, large: f64, least: f64| match large / small.max(least) {
        ratio if ratio > 12.0 => format!("**×{ratio:.1}**"),
        _ => format!("×{:.1}", large / small),
    };
    let time = growth(small.seconds, large.seconds, LEAST_SECONDS);
    let memory = growth(small.bytes, large.bytes, 0.0);
    format!("{:.1} ms {time}, {:.0} MiB {memory}", large.seconds * 1e3, large.bytes / 1048576.0)
}

fn table(shape: &Shape) {
    let dirs = [1, 10].map(|scale| {
        let dir = support::scratch();
        (shape.build)(&Log::open(dir.path().join("log")).unwrap().0.buffered(), scale);
        features::write_export(dir.path());
        features::write_first_events(dir.path(), shape.durable_percent);
        features::write_damaged_copy(dir.path());
        dir
    });
    println!("\n{}; × is the growth from a tenth of that\n", shape.name);
    println!("| Feature | Blocking | Async | Command line | Python |\n|---|---|---|---|---|");
    for feature in &FEATURES {
        let cells = INTERFACES.map(|interface| {
            let costs = interface.measure(feature, dirs.each_ref().map(|dir| dir.path()));
            costs.map(|[small, large]| cell(small, large)).unwrap_or_default()
        });
        println!("| {} | {} |", feature.name, cells.join(" | "));
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [flag, interface, feature] = &arguments[..]
        && flag == "--child"
    {
        return interfaces::child(interface, feature);
    }
    let chosen = Vec::from_iter(arguments.iter().filter(|it| !it.starts_with('-')));
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|it| name.contains(*it));
    if interfaces::python().is_none() {
        println!("Python is left out: set KEELOG_PYTHON to an interpreter that has the package.");
    }
    shapes::ALL.iter().filter(|shape| is_chosen(shape.name)).for_each(table);
    if is_chosen("headlines") {
        headlines::run();
    }
}
