//! Formats times, durations and long texts for display.

use jiff::{Timestamp, tz::TimeZone};

use crate::output::count;

fn format_local_time(unix_ms: u64, format: &str) -> String {
    let time = i64::try_from(unix_ms).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    time.map_or_else(
        || unix_ms.to_string(),
        |it| it.to_zoned_datetime(TimeZone::system()).strftime(format).to_string(),
    )
}

pub fn format_date_time(unix_ms: u64) -> String {
    format_local_time(unix_ms, "%Y-%m-%d %H:%M:%S %Z")
}

pub fn format_time_of_day(unix_ms: u64) -> String {
    format_local_time(unix_ms, "%H:%M:%S%.3f")
}

pub fn format_duration(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..120_000 => format!("{:.1} s", ms as f64 / 1e3),
        120_000..7_200_000 => format!("{} min", ms / 60_000),
        _ => format!("{:.1} h", ms as f64 / 3.6e6),
    }
}

/// At most `lines` lines and `characters` characters of `text`, and how much more there is.
pub fn truncate_text(text: &str, lines: usize, characters: usize) -> String {
    let by_lines = text.match_indices('\n').nth(lines - 1).map(|it| it.0);
    let by_characters = text.char_indices().nth(characters).map(|it| it.0);
    match by_lines.into_iter().chain(by_characters).min() {
        Some(end) => {
            format!("{}… ({} more)", &text[..end], count(text[end..].chars().count(), "character"))
        }
        None => text.into(),
    }
}
