//! The native half of the Node.js package. It converts values and calls the crate; `src/native.ts`
//! has its types. Payloads cross as JSON text.

pub mod action;
pub mod failure;
pub mod guard;
pub mod log;
pub mod outcome;
pub mod queue;
pub mod recovery;
pub mod run;
pub mod stream;
pub mod task;
