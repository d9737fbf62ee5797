//! Keeps the files that commands write out of logs.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::error::with_code;

/// Refuses a path that leads, by any link, into a log's directory or to a segment.
pub fn check(path: &Path) -> Result<()> {
    if resolved(path).parent().is_some_and(is_log) || is_segment(path) {
        bail!(with_code(
            "unsafe_destination",
            format!(
                "{path:?} is in a log, which holds only its own files; write it somewhere else"
            )
        ));
    }
    Ok(())
}

/// Follows symbolic links, also to a file that is not there yet.
fn resolved(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let links = std::iter::successors(Some(Path::new(".").join(path)), follow);
    links.take(64).last().unwrap_or_default()
}

fn is_log(dir: &Path) -> bool {
    let is_segment_name = |name: &str| {
        name.strip_suffix(".seg").is_some_and(|it| it.len() == 10 && it.parse::<u32>().is_ok())
    };
    let mut entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_str().is_some_and(is_segment_name))
}

/// A hard link may be anywhere, under any name.
fn is_segment(path: &Path) -> bool {
    let mut magic = [0; 8];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"KEELOG\r\n"
}
