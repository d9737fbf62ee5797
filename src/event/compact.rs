//! Drops the white space between the tokens of valid JSON, and checks its depth.
//!
//! Every payload passes here, so it is read a block at a time, as masks with one bit a byte.

use std::hint::cold_path;

use wide::u8x64;

use super::EventError;

const BLOCK: usize = 64;

/// The text without white space, if it had any.
pub(super) fn compact(text: &str, max_depth: usize) -> Result<Option<String>, EventError> {
    let bytes = text.as_bytes();
    let (mut strings, mut out) = (StringState::default(), String::new());
    let (mut copied, mut depth) = (0, 0_usize);
    for start in (0..bytes.len()).step_by(BLOCK) {
        let block = load_block(&bytes[start..]);
        let outside = strings.mask_outside_strings(block);
        let mut structural =
            if outside == 0 { 0 } else { outside & match_brackets_and_spaces(block) };
        while structural != 0 {
            let at = start + structural.trailing_zeros() as usize;
            structural &= structural - 1;
            match bytes[at] {
                b'[' | b'{' if depth == max_depth => return Err(EventError::TooDeep),
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {
                    cold_path();
                    if copied == 0 {
                        out.reserve(text.len());
                    }
                    out.push_str(&text[copied..at]);
                    copied = at + 1;
                }
            }
        }
    }
    Ok((copied > 0).then(|| out + &text[copied..]))
}

/// The first block of `bytes`. A short one is padded with digits, which are not structural.
#[inline(always)]
fn load_block(bytes: &[u8]) -> u8x64 {
    u8x64::from_array(bytes.first_chunk().copied().unwrap_or_else(|| {
        cold_path();
        let mut padded = [b'0'; BLOCK];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }))
}

#[inline(always)]
fn match_byte(block: u8x64, byte: u8) -> u8x64 {
    block.simd_eq(u8x64::splat(byte))
}

#[inline(always)]
fn match_brackets_and_spaces(block: u8x64) -> u64 {
    // Square brackets and braces differ in this one bit.
    let braced = block | u8x64::splat(0x20);
    (match_byte(braced, b'{') | match_byte(braced, b'}') | block.simd_le(u8x64::splat(b' ')))
        .to_bitmask()
}

/// The string state that is carried from one block to the next.
#[derive(Default)]
struct StringState {
    /// All ones while a string is open.
    open: u64,
    /// 1 if the last block ended in a backslash that escapes the next byte.
    escaped: u64,
}

impl StringState {
    /// The bytes of the next block that are in no string.
    #[inline(always)]
    fn mask_outside_strings(&mut self, block: u8x64) -> u64 {
        let (quotes, backslashes) = (match_byte(block, b'"'), match_byte(block, b'\\'));
        let mut escaped = std::mem::take(&mut self.escaped);
        if !(quotes | backslashes).any() {
            return !self.open;
        }
        // From left to right, each backslash that is not itself escaped escapes the next byte.
        let mut escapes = backslashes.to_bitmask() & !escaped;
        while escapes != 0 {
            cold_path();
            let first = escapes.isolate_lowest_one();
            (escaped, self.escaped) = (escaped | (first << 1), first >> 63);
            escapes &= !(first | (first << 1));
        }
        // Each bit becomes the parity of the quotes up to it.
        let quotes = quotes.to_bitmask() & !escaped;
        let inside = (0..6).fold(quotes, |bits, step| bits ^ (bits << (1 << step))) ^ self.open;
        self.open = (inside >> 63).wrapping_neg();
        !inside
    }
}
