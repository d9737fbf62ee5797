//! The encoding of a session's row in the index.

use crate::event::codec::{Decoder, Encoder, Undecodable};
use crate::storage::metadata::SessionMetadata;

pub(super) fn encode_row(row: &SessionMetadata, out: &mut Encoder<'_>) {
    let base = row.base.as_ref().map(|(name, seq)| (name.as_str(), seq));
    out.put((u64::from(row.generation), row.last_seq, row.last_ts, row.run_count, base));
    out.put((row.is_at_rest, row.is_deleted, row.has_forks, row.live.is_some()));
    row.live.iter().for_each(|live| out.live(live));
}

pub(super) fn decode_row(decoder: &mut Decoder<'_>) -> Result<SessionMetadata, Undecodable> {
    let (generation, last_seq, last_ts, run_count, base): (u64, _, _, _, Option<(&str, _)>) =
        decoder.take()?;
    let (is_at_rest, is_deleted, has_forks, has_live): (_, _, _, bool) = decoder.take()?;
    let live = has_live.then(|| decoder.live()).transpose()?;
    let (generation, base) = (generation.into(), base.map(|(name, seq)| (name.into(), seq)));
    Ok(SessionMetadata {
        generation,
        last_seq,
        last_ts,
        run_count,
        is_at_rest,
        base,
        live,
        is_deleted,
        has_forks,
    })
}
