//! SHA-256 digests of canonical JSON.

use std::fmt;

use serde::{Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use super::{Json, canonical, json};

const PREFIX: &str = "sha256:";

/// A SHA-256 digest, printed as `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    /// The digest of some bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Digest(Sha256::digest(bytes).into())
    }

    pub(crate) fn of_reader(mut reader: impl std::io::Read) -> std::io::Result<Self> {
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 << 10]);
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(Digest(hasher.finalize().into())),
                len => hasher.update(&buffer[..len]),
            }
        }
    }

    /// The `args_digest` of a call.
    pub fn of_call(tool: &str, args: &Json<'_>) -> Self {
        // Sorting the members needs capacity for a second copy of them.
        let mut text = String::with_capacity(2 * args.text().len() + tool.len() + 20);
        text.push_str("{\"args\":");
        canonical::write(args.text(), &mut text);
        text.push_str(",\"tool\":");
        json::quote(tool, &mut text);
        text.push('}');
        Digest::of(text)
    }

    /// Whether `text` is this digest as it is printed.
    pub fn matches(&self, text: &str) -> bool {
        text.strip_prefix(PREFIX) == Some(self.hex(&mut [0; 64]))
    }

    pub(crate) fn get_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    fn hex<'a>(&self, buffer: &'a mut [u8; 64]) -> &'a str {
        faster_hex::hex_encode(&self.0, buffer).expect("32 bytes are 64 digits")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        f.write_str(self.hex(&mut [0; 64]))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> String {
        let mut text = String::with_capacity(PREFIX.len() + 64);
        text.push_str(PREFIX);
        text + digest.hex(&mut [0; 64])
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The running digest of a JSON array that grows an element at a time.
#[derive(Clone)]
pub(crate) struct ArrayDigest {
    hasher: Sha256,
    is_empty: bool,
}

impl ArrayDigest {
    /// `opening` is the text up to and including the `[`.
    pub(crate) fn new(opening: &str) -> Self {
        ArrayDigest { hasher: Sha256::new_with_prefix(opening), is_empty: true }
    }

    pub(crate) fn push(&mut self, canonical: &str) {
        if !std::mem::take(&mut self.is_empty) {
            self.hasher.update(",");
        }
        self.hasher.update(canonical);
    }

    /// `closing` is the text from the `]` on. The array can still grow afterwards.
    pub(crate) fn finish(&self, closing: &str) -> Digest {
        Digest(self.hasher.clone().chain_update(closing).finalize().into())
    }
}
