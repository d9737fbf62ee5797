//! Where each entry lies on the page's time axis.

use super::timeline::Entry;
use crate::display::format_duration;

/// A pause this long, such as the one after a crash, would leave no room for anything else.
const LONG_PAUSE_MS: u64 = 60_000;
const TICKS: usize = 5;

pub struct Axis {
    /// For each entry, from 0 to 100.
    pub at: Vec<f64>,
    /// Each pause that is drawn short: the entry before it, and how long it was.
    pub pauses: Vec<(usize, u64)>,
    pub ticks: Vec<(f64, String)>,
    /// If not, events have no times, and are evenly spaced.
    pub is_time: bool,
}

impl Axis {
    pub fn new(entries: &[Entry]) -> Axis {
        // A clock can step back, and an event that recovery wrote may have no time.
        let first = entries.first().and_then(|entry| entry.ts);
        let latest = entries.iter().scan(first.unwrap_or(0), |latest, entry| {
            *latest = entry.ts.unwrap_or(0).max(*latest);
            Some(*latest - first.unwrap_or(0))
        });
        let mut times: Vec<_> = latest.collect();
        let is_time = first.is_some() && times.last() > Some(&0);
        if !is_time {
            times = (0..entries.len() as u64).collect();
        }

        let steps = || times.windows(2).map(|pair| pair[1] - pair[0]);
        let busy: u64 = steps().filter(|step| *step < LONG_PAUSE_MS).sum();
        let is_pause = |step: u64| step >= LONG_PAUSE_MS && step > busy;
        let pauses: Vec<_> = steps().enumerate().filter(|(_, step)| is_pause(*step)).collect();
        let pause_width = busy.max(1) as f64 / 6_f64.max(pauses.len() as f64);
        let mut at = vec![0.0];
        for step in steps() {
            at.push(at[at.len() - 1] + if is_pause(step) { pause_width } else { step as f64 });
        }
        let total = at[at.len() - 1].max(f64::MIN_POSITIVE);
        at.iter_mut().for_each(|x| *x = *x / total * 100.0);

        let tick = |index: usize| {
            let x = index as f64 * 100.0 / (TICKS - 1) as f64;
            let before = at.partition_point(|it| *it <= x).checked_sub(1)?;
            if !is_time {
                return Some((at[before], format!("event {}", entries.get(before)?.seq)));
            }
            let share =
                at.get(before + 1).map_or(0.0, |after| (x - at[before]) / (after - at[before]));
            let step = times.get(before + 1).map_or(0, |after| after - times[before]);
            let ms = times[before] + (share * step as f64) as u64;
            (!is_pause(step) || share == 0.0).then(|| (x, format!("+{}", format_duration(ms))))
        };
        let ticks = (0..TICKS).filter_map(tick).collect();
        Axis { at, pauses, ticks, is_time }
    }
}
