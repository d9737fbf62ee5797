//! Trying again after another process has come first.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::event::Event;

/// Another process's release, or its death, takes a moment to reach the leader.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(50);
const MAX_CONFLICT_COUNT: u32 = 10_000;

/// Calls `operation` again after a conflict, and while its session is held for up to `timeout`.
#[inline(always)]
pub(super) fn retry<T>(timeout: Duration, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
    let (mut start, mut conflict_count) = (None, 0);
    loop {
        let result = operation();
        let timeout = match &result {
            Err(Error::Conflict(_)) if conflict_count < MAX_CONFLICT_COUNT => {
                conflict_count += 1;
                continue;
            }
            Err(Error::SessionBusy(_)) => timeout,
            Err(Error::SessionHeld { .. }) => timeout.max(RELEASE_TIMEOUT),
            _ => return result,
        };
        let elapsed = start.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= timeout {
            return result;
        }
        std::thread::sleep(
            (elapsed / 4).clamp(Duration::from_micros(200), Duration::from_millis(20)),
        );
    }
}

/// As [`retry`], with each `seq` as the caller gave it.
#[inline(always)]
pub(super) fn retry_append<'e, T>(
    events: &mut [Event<'e>],
    mut append: impl FnMut(&mut [Event<'e>]) -> Result<T>,
) -> Result<T> {
    let given_seqs = SmallVec::<_, 4>::from_iter(events.iter().map(|event| event.seq));
    retry(Duration::ZERO, || {
        append(events).inspect_err(|_| {
            events.iter_mut().zip(&given_seqs).for_each(|(event, seq)| event.seq = *seq)
        })
    })
}
