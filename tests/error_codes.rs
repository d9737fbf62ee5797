//! The error codes are exactly those in `docs/errors.md`.

use std::collections::BTreeSet;
use std::path::Path;

use keelog::formats::ReadError;
use keelog::{Error, EventError, Refusal, StorageError};
use strum::VariantNames;
use walkdir::WalkDir;

/// The literal codes in the sources under `directory`: `with_code("…"` and `code = "…"`.
fn find_literal_codes(directory: &str) -> Vec<String> {
    let mut codes = Vec::new();
    for entry in WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(directory)) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|it| it == "rs" || it == "py") {
            let source = std::fs::read_to_string(path).unwrap().replace(char::is_whitespace, "");
            for prefix in ["with_code(\"", "code=\""] {
                let literals = source.split(prefix).skip(1);
                codes.extend(literals.map(|rest| rest.split_once('"').unwrap().0.to_owned()));
            }
        }
    }
    codes
}

#[test]
fn codes_match_the_documented_table() {
    let rows = include_str!("../docs/errors.md").lines().filter_map(|it| it.strip_prefix("| `"));
    let documented: BTreeSet<_> = rows.map(|row| row.split_once('`').unwrap().0).collect();

    let literals = ["src/bin", "python/src", "python/package"].map(find_literal_codes).concat();
    let is_wrapper = |name: &&str| matches!(*name, "storage" | "event" | "refused");
    let mut actual: BTreeSet<_> =
        Error::VARIANTS.iter().copied().filter(|name| !is_wrapper(name)).collect();
    actual.extend(
        [StorageError::VARIANTS, EventError::VARIANTS, Refusal::VARIANTS, ReadError::VARIANTS]
            .concat(),
    );
    actual.extend(literals.iter().map(String::as_str));

    let (undocumented, unused) = (&actual - &documented, &documented - &actual);
    assert!(actual == documented, "undocumented: {undocumented:?}; unused: {unused:?}");
}

#[test]
fn wrappers_return_the_inner_code() {
    let refusal = Refusal::WrongSeq { given: 2, next: 1 };
    assert_eq!(Error::Refused { session: "s".into(), index: 0, refusal }.code(), "wrong_seq");
    assert_eq!(Error::from(StorageError::Closed).code(), "closed");
    assert_eq!(Error::from(keelog::Json::parse("{").unwrap_err()).code(), "invalid_json");
    assert_eq!(Error::NoGap.code(), "no_gap");
}
