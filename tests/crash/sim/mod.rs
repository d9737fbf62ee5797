//! Random workloads, checked against a model. The fuzz targets share this module, with their input
//! as the `ChoiceSource`.

pub mod check;
pub mod choices;
pub mod events;
pub mod model;
pub mod scenario;
pub mod workload;

pub const LOG: &str = "/log";
