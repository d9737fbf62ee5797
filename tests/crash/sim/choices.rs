//! The source of a workload's choices.

pub enum ChoiceSource<'a> {
    Seeded(fastrand::Rng),
    /// A fuzzer's input, one byte for each choice, and zeros after it.
    #[allow(dead_code, reason = "only the fuzz targets make these")]
    Bytes(&'a [u8]),
}

impl ChoiceSource<'_> {
    pub fn seeded(seed: u64) -> Self {
        ChoiceSource::Seeded(fastrand::Rng::with_seed(seed))
    }

    /// Returns a number in `0..limit`.
    pub fn index_below(&mut self, limit: usize) -> usize {
        match self {
            ChoiceSource::Seeded(rng) => rng.usize(..limit),
            ChoiceSource::Bytes(bytes) => {
                let byte = usize::from(*bytes.split_off_first().unwrap_or(&0));
                if limit > 256 { byte * limit / 256 } else { byte % limit }
            }
        }
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.index_below(count) == count - 1
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index_below(choices.len())]
    }

    pub fn is_exhausted(&self) -> bool {
        matches!(self, ChoiceSource::Bytes([]))
    }
}
