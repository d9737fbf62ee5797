//! The binary form: what one record holds. `docs/format.md` gives the bytes.
//!
//! This is the only file that uses bincode, and golden logs pin its output.

use std::borrow::Cow;
use std::hint::cold_path;

use bincode::config::{Configuration, Limit, LittleEndian, Varint};
use bincode::de::BorrowDecode;
use bincode::enc::Encode;
use wide::u8x16;

use super::field::{Sink, Source, StringEnum};
use super::{Body, Continues, Event, Json, MAX_BATCH_BYTES};

type Config = Configuration<LittleEndian, Varint, Limit<MAX_BATCH_BYTES>>;
const CONFIG: Config = bincode::config::standard().with_limit();

/// In bincode's varints, a lower first byte is the number itself.
const U16_FOLLOWS: u8 = 251;

const DELETED: u8 = 64;
const GAP_MARKED: u8 = 65;
const GAP_ACCEPTED: u8 = 66;

const HAS_TS: u8 = 1;
const HAS_ID: u8 = 1 << 1;
const HAS_PROVIDER: u8 = 1 << 2;
const HIDDEN: u8 = 1 << 3;
const AT_REST: u8 = 1 << 4;
const HAS_LIVE: u8 = 1 << 5;
const HAS_BASE: u8 = 1 << 6;

/// The decoded content of one record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "nearly every entry is an event")]
pub(crate) enum Entry<'a> {
    Event(Event<'a>, SessionSnapshot),
    /// Every earlier event of this session is deleted.
    Deleted {
        session: &'a str,
    },
    /// Each unfinished run has its `log_gap`.
    GapMarked,
    GapAccepted {
        note: Json<'a>,
    },
}

/// What the resolver knew of a session after an event. With it, the index needs no resolver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct SessionSnapshot {
    /// The last run has ended, and nothing is open or blocked.
    pub is_at_rest: bool,
    pub runs: u64,
    /// Set by a summary, or by a fork that inherits one.
    pub live: Option<Box<LiveSeqs>>,
    /// Set by a fork's first record: the session that stores the event before it.
    pub base: Option<Box<str>>,
}

impl SessionSnapshot {
    /// Whether `event`, which this follows, is the first that its session stores.
    #[inline]
    pub(crate) fn is_first_record(&self, event: &Event<'_>) -> bool {
        event.seq == 1 || self.base.is_some()
    }
}

/// The events that a summarized session still needs: `keeps`, and all after `through`.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct LiveSeqs {
    pub summary_seq: u64,
    pub through: u64,
    pub keeps: Vec<u64>,
}

impl LiveSeqs {
    pub(crate) fn contains(&self, seq: u64) -> bool {
        seq > self.through || self.keeps.binary_search(&seq).is_ok()
    }
}

/// The bytes are not something that this version writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Undecodable;

/// Appends bincode values to a buffer.
pub(crate) struct Encoder<'a>(pub &'a mut Vec<u8>);

impl Encoder<'_> {
    #[inline]
    pub(crate) fn put(&mut self, value: impl Encode) -> &mut Self {
        bincode::encode_into_std_write(value, self.0, CONFIG).expect("a Vec takes any write");
        self
    }

    /// As `put`, without a call for the short numbers that events are full of.
    #[inline(always)]
    fn varint(&mut self, value: u64) {
        if value < U16_FOLLOWS.into() {
            self.0.extend_from_slice(&[value as u8]);
        } else if value <= u16::MAX.into() {
            self.0.extend_from_slice(&[U16_FOLLOWS, value as u8, (value >> 8) as u8]);
        } else {
            cold_path();
            self.put(value);
        }
    }

    #[inline]
    fn text(&mut self, text: &str) {
        self.varint(text.len() as u64);
        self.0.extend_from_slice(text.as_bytes());
    }

    pub(crate) fn live(&mut self, live: &LiveSeqs) {
        self.put((live.summary_seq, live.through, &live.keeps));
    }

    #[inline(always)]
    pub(crate) fn event(&mut self, event: &Event<'_>, snapshot: &SessionSnapshot) {
        let bit = |is_set: bool, bit: u8| if is_set { bit } else { 0 };
        let flags = bit(event.ts.is_some(), HAS_TS)
            | bit(event.id.is_some(), HAS_ID)
            | bit(event.provider.is_some(), HAS_PROVIDER)
            | bit(event.hidden, HIDDEN)
            | bit(snapshot.is_at_rest, AT_REST)
            | bit(snapshot.live.is_some(), HAS_LIVE)
            | bit(snapshot.base.is_some(), HAS_BASE);
        self.0.extend_from_slice(&[event.body.tag(), flags]);
        self.text(&event.session);
        self.text(&event.run);
        self.varint(event.seq);
        self.varint(snapshot.runs);
        if let Some(ts) = event.ts {
            self.0.extend_from_slice(&ts.to_le_bytes()[..6]);
        }
        if let Some(live) = &snapshot.live {
            cold_path();
            self.live(live);
        }
        if flags & (HAS_BASE | HAS_ID | HAS_PROVIDER) != 0 {
            cold_path();
            let provider = event.provider.as_ref().map(Json::text);
            let texts = [snapshot.base.as_deref(), event.id.as_deref(), provider];
            texts.into_iter().flatten().for_each(|text| self.text(text));
        }
        event.body.write(self);
    }

    #[inline(never)]
    pub(crate) fn entry(&mut self, entry: &Entry<'_>) {
        match entry {
            Entry::Event(event, snapshot) => self.event(event, snapshot),
            Entry::Deleted { session } => _ = self.put((DELETED, session)),
            Entry::GapMarked => _ = self.put(GAP_MARKED),
            Entry::GapAccepted { note } => _ = self.put((GAP_ACCEPTED, note.text())),
        }
    }
}

impl<'e> Sink<'e> for Encoder<'_> {
    fn optional(&mut self, is_present: bool) {
        self.0.push(is_present.into());
    }

    #[inline(always)]
    fn name(&mut self, _: &'static str, value: &str) {
        self.text(value);
    }

    #[inline(always)]
    fn json(&mut self, _: &'static str, value: &Json<'_>) {
        self.text(value.text());
    }

    fn number(&mut self, _: &'static str, value: u64) {
        self.put(value);
    }

    fn flag(&mut self, _: &'static str, value: bool) {
        self.0.push(value.into());
    }

    fn variant<W: StringEnum>(&mut self, _: &'static str, value: W) {
        self.0.push(value.index() as u8);
    }

    fn continues(&mut self, _: &'static str, value: &Continues) {
        self.put((&value.run, value.seq, &value.boundary_digest, &value.replay_digest));
    }
}

/// Takes bincode values off the front of a slice.
pub(crate) struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    /// Only for values that allocate nothing: a length from disk is not to be trusted.
    pub(crate) fn take<T: BorrowDecode<'a, ()> + Copy>(&mut self) -> Result<T, Undecodable> {
        let (value, len) =
            bincode::borrow_decode_from_slice(self.0, CONFIG).map_err(|_| Undecodable)?;
        self.0 = &self.0[len..];
        Ok(value)
    }

    #[inline(always)]
    fn byte(&mut self) -> Result<u8, Undecodable> {
        self.0.split_off_first().copied().ok_or(Undecodable)
    }

    /// As `take`, without a call for the short numbers that events are full of.
    #[inline(always)]
    fn varint(&mut self) -> Result<u64, Undecodable> {
        let value;
        (value, self.0) = match *self.0 {
            [value @ ..U16_FOLLOWS, ref rest @ ..] => (value.into(), rest),
            [U16_FOLLOWS, low, high, ref rest @ ..] => {
                (u16::from_le_bytes([low, high]).into(), rest)
            }
            _ => decode_out_of_line(self.0, Decoder::take)?,
        };
        Ok(value)
    }

    #[inline(always)]
    pub(crate) fn text(&mut self) -> Result<&'a str, Undecodable> {
        let len = usize::try_from(self.varint()?).map_err(|_| Undecodable)?;
        // Most names are short ASCII, which one SIMD load can verify.
        let high = |next: &[u8; 16]| u8x16::from_array(*next).simd_ge(u8x16::splat(0x80));
        let ascii =
            self.0.first_chunk().map_or(0, |it| (high(it).to_bitmask() as u16).trailing_zeros());
        let bytes = self.0.split_off(..len).ok_or(Undecodable)?;
        if len <= ascii as usize {
            // SAFETY: ASCII is UTF-8.
            return Ok(unsafe { std::str::from_utf8_unchecked(bytes) });
        }
        simdutf8::basic::from_utf8(bytes).map_err(|_| Undecodable)
    }

    #[inline(always)]
    fn bytes(&mut self) -> Result<&'a [u8], Undecodable> {
        let len = usize::try_from(self.varint()?).map_err(|_| Undecodable)?;
        self.0.split_off(..len).ok_or(Undecodable)
    }

    pub(crate) fn live(&mut self) -> Result<LiveSeqs, Undecodable> {
        let (summary_seq, through, count): (u64, u64, u64) = self.take()?;
        let keeps: Vec<u64> = (0..count).map(|_| self.take()).collect::<Result<_, _>>()?;
        let is_ordered = through < summary_seq
            && keeps.is_sorted_by(|a, b| a < b)
            && keeps.iter().all(|seq| (1..=through).contains(seq));
        if is_ordered { Ok(LiveSeqs { summary_seq, through, keeps }) } else { Err(Undecodable) }
    }

    #[inline(always)]
    fn optional_text(&mut self, flags: u8, bit: u8) -> Result<Option<&'a str>, Undecodable> {
        if flags & bit == 0 { Ok(None) } else { self.text().map(Some) }
    }

    #[inline(always)]
    fn finish(&self) -> Result<(), Undecodable> {
        if self.0.is_empty() { Ok(()) } else { Err(Undecodable) }
    }
}

/// Decodes a rare field with a separate decoder, so that the caller's can stay in registers.
#[cold]
#[inline(never)]
fn decode_out_of_line<'a, T>(
    bytes: &'a [u8],
    read: impl FnOnce(&mut Decoder<'a>) -> Result<T, Undecodable>,
) -> Result<(T, &'a [u8]), Undecodable> {
    let mut decoder = Decoder(bytes);
    Ok((read(&mut decoder)?, decoder.0))
}

/// An event's record, decoded up to its body. An `Event` is large, so it is built last, in place.
pub(crate) struct EventHeader<'a> {
    pub session: &'a str,
    pub seq: u64,
    tag: u8,
    hidden: bool,
    run: &'a str,
    ts: Option<u64>,
    id: Option<&'a str>,
    provider: Option<&'a str>,
    body: Decoder<'a>,
}

impl<'a> EventHeader<'a> {
    /// Returns the session and the `seq` of an event's record, and decodes no more of it.
    #[inline(always)]
    pub(crate) fn peek_identity(bytes: &'a [u8]) -> Result<(&'a [u8], u64), Undecodable> {
        let mut decoder = Decoder(bytes.get(2..).ok_or(Undecodable)?);
        let (session, _run) = (decoder.bytes()?, decoder.bytes()?);
        Ok((session, decoder.varint()?))
    }

    #[inline(always)]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<(Self, SessionSnapshot), Undecodable> {
        let mut it = Decoder(bytes);
        let (tag, flags) = (it.byte()?, it.byte()?);
        let (session, run, seq, runs) = (it.text()?, it.text()?, it.varint()?, it.varint()?);
        // The upper bounds let later increments proceed without overflow.
        if flags >= HAS_BASE << 1 || !(1..1 << 48).contains(&seq) || runs > seq {
            return Err(Undecodable);
        }
        let mut ts = None;
        if flags & HAS_TS != 0 {
            let (&[a, b, c, d, e, f], rest) = it.0.split_first_chunk().ok_or(Undecodable)?;
            (ts, it.0) = (Some(u64::from_le_bytes([a, b, c, d, e, f, 0, 0])), rest);
        }
        let (mut live, mut base) = (None, None);
        if flags & (HAS_LIVE | HAS_BASE) != 0 {
            ((live, base), it.0) = decode_out_of_line(it.0, |it| {
                let live = if flags & HAS_LIVE == 0 { None } else { Some(Box::new(it.live()?)) };
                Ok((live, it.optional_text(flags, HAS_BASE)?.map(Box::from)))
            })?;
        }
        let id = it.optional_text(flags, HAS_ID)?;
        let provider = it.optional_text(flags, HAS_PROVIDER)?;
        let hidden = flags & HIDDEN != 0;
        let head = EventHeader { session, seq, tag, hidden, run, ts, id, provider, body: it };
        Ok((head, SessionSnapshot { is_at_rest: flags & AT_REST != 0, runs, live, base }))
    }

    #[inline(always)]
    pub(crate) fn into_event(self) -> Result<Event<'a>, Undecodable> {
        let EventHeader { session, seq, tag, hidden, run, ts, id, provider, body: mut rest } = self;
        let body = Body::read(tag, &mut rest)?.ok_or(Undecodable)?;
        let (session, run) = (session.into(), run.into());
        let (id, provider) = (id.map(Cow::Borrowed), provider.map(Json::trusted));
        Ok(Event { session, run, seq, ts, id, hidden, provider, body })
    }
}

impl<'a> Entry<'a> {
    /// Whether `bytes` claim to be an event, without decoding them.
    #[inline]
    pub(crate) fn is_event(bytes: &[u8]) -> bool {
        !matches!(bytes.first(), Some(&(DELETED | GAP_MARKED | GAP_ACCEPTED)))
    }

    #[inline(always)]
    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self, Undecodable> {
        let mut decoder = Decoder(bytes);
        let entry = match decoder.byte()? {
            DELETED => Entry::Deleted { session: decoder.text()? },
            GAP_MARKED => Entry::GapMarked,
            GAP_ACCEPTED => Entry::GapAccepted { note: decoder.json("")? },
            _ => {
                let (head, snapshot) = EventHeader::decode(bytes)?;
                return Ok(Entry::Event(head.into_event()?, snapshot));
            }
        };
        decoder.finish().map(|()| entry)
    }
}

impl<'a> Source<'a> for Decoder<'a> {
    type Error = Undecodable;

    #[inline(always)]
    fn end_body(&self) -> Result<(), Undecodable> {
        self.finish()
    }

    #[inline(always)]
    fn is_present(&mut self, _: &'static str, _: bool) -> Result<bool, Undecodable> {
        self.flag("")
    }

    #[inline(always)]
    fn name(&mut self, _: &'static str) -> Result<Cow<'a, str>, Undecodable> {
        self.text().map(Cow::Borrowed)
    }

    #[inline(always)]
    fn json(&mut self, _: &'static str) -> Result<Json<'a>, Undecodable> {
        self.text().map(Json::trusted)
    }

    #[inline(always)]
    fn number(&mut self, _: &'static str) -> Result<u64, Undecodable> {
        self.varint()
    }

    #[inline(always)]
    fn flag(&mut self, _: &'static str) -> Result<bool, Undecodable> {
        [false, true].get(usize::from(self.byte()?)).copied().ok_or(Undecodable)
    }

    #[inline(always)]
    fn variant<W: StringEnum>(&mut self, _: &'static str) -> Result<W, Undecodable> {
        W::ALL.get(usize::from(self.byte()?)).copied().ok_or(Undecodable)
    }

    #[inline(always)]
    fn continues(&mut self, _: &'static str) -> Result<Box<Continues>, Undecodable> {
        let continues;
        (continues, self.0) = decode_out_of_line(self.0, |it| {
            Ok(Box::new(Continues {
                run: it.text()?.into(),
                seq: it.take()?,
                boundary_digest: it.text()?.into(),
                replay_digest: it.text()?.into(),
            }))
        })?;
        Ok(continues)
    }
}
