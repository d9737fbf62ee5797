//! Provider formats: import, export, conversion, the doctor, and the commands around them.

mod checker;
mod convert;
mod corpus;
mod detection;
mod documents;
mod invariants;
mod live;
mod mutate;
mod provider_rules;
mod repair;
mod runnable_calls;
mod session_files;
mod support;
mod unknown_text;

#[cfg(feature = "cli")]
mod cli {
    mod arrays;
    mod doctor;
    mod inspect;
    mod shell;
    mod transfer;
}
