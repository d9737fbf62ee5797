//! The positions of consecutive events of one session, as LEB128 differences.

use std::ops::RangeInclusive;

use crate::event::codec::{Decoder, Encoder, Undecodable};
use crate::storage::position::Position;

#[derive(Clone, Debug, Default)]
pub(super) struct Positions {
    pub first_seq: u64,
    count: u64,
    last: u64,
    pub bytes: Vec<u8>,
}

impl Positions {
    #[inline(always)]
    pub(super) fn push(&mut self, seq: u64, position: Position) {
        if self.count == 0 {
            self.first_seq = seq;
        }
        let mut step = u64::from(position).wrapping_sub(self.last);
        while step >= 0x80 {
            self.bytes.push(step as u8 | 0x80);
            step >>= 7;
        }
        self.bytes.push(step as u8);
        (self.count, self.last) = (self.count + 1, position.into());
    }

    pub(super) fn next_seq(&self) -> u64 {
        self.first_seq + self.count
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Position)> {
        let steps = self.bytes.split_inclusive(|byte| *byte < 0x80);
        let steps =
            steps.map(|it| it.iter().rfold(0, |step, byte| step << 7 | u64::from(byte & 0x7F)));
        (self.first_seq..).zip(steps.scan(0_u64, |position, step| {
            *position = position.wrapping_add(step);
            Some(Position::from(*position))
        }))
    }

    pub(super) fn collect(&self, seqs: &RangeInclusive<u64>, out: &mut Vec<Position>) {
        if self.next_seq() > *seqs.start() {
            let target = self.iter().take_while(|(seq, _)| seq <= seqs.end());
            out.extend(target.filter(|(seq, _)| seq >= seqs.start()).map(|(_, position)| position));
        }
    }

    pub(super) fn encode(&self, out: &mut Encoder<'_>) {
        out.put((self.first_seq, self.count, self.last, &self.bytes[..]));
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Result<Self, Undecodable> {
        let (first_seq, count, last, bytes): (_, _, _, &[u8]) = decoder.take()?;
        Ok(Positions { first_seq, count, last, bytes: bytes.into() })
    }
}
