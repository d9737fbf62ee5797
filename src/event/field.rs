//! The kinds of field that events are made of.
//!
//! [`Body`](super::Body) lists its fields once. Each form (JSON, canonical JSON, binary) is a
//! [`Sink`] that they are written to or a [`Source`] that they are read from.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::Json;

/// What a continuation run saw of the history before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Continues {
    /// The run before.
    pub run: String,
    /// That run's last `seq`.
    pub seq: u64,
    /// The boundary digest up to there.
    pub boundary_digest: String,
    /// The replay digest up to there.
    pub replay_digest: String,
}

/// An enum whose values are strings in JSON and indexes on disk.
pub(super) trait StringEnum: Copy + 'static {
    const ALL: &[Self];
    const NAMES: &[&str];
    fn index(self) -> usize;
}

pub(super) trait Sink<'e> {
    /// Announces an optional field. Its value follows if it is present.
    fn optional(&mut self, _is_present: bool) {}
    fn name(&mut self, key: &'static str, value: &'e str);
    fn json(&mut self, key: &'static str, value: &'e Json<'e>);
    fn number(&mut self, key: &'static str, value: u64);
    fn flag(&mut self, key: &'static str, value: bool);
    fn variant<W: StringEnum>(&mut self, key: &'static str, value: W);
    fn continues(&mut self, key: &'static str, value: &'e Continues);
}

pub(super) trait Source<'a> {
    type Error;
    /// Refuses bytes that follow a body's last field. This comes before the body is built, since
    /// one that may yet have to be dropped is slow to move.
    fn end_body(&self) -> Result<(), Self::Error> {
        Ok(())
    }
    /// `null` is a value for a JSON field, and stands for absence in any other.
    fn is_present(&mut self, key: &'static str, null_is_value: bool) -> Result<bool, Self::Error>;
    fn name(&mut self, key: &'static str) -> Result<Cow<'a, str>, Self::Error>;
    fn json(&mut self, key: &'static str) -> Result<Json<'a>, Self::Error>;
    fn number(&mut self, key: &'static str) -> Result<u64, Self::Error>;
    fn flag(&mut self, key: &'static str) -> Result<bool, Self::Error>;
    fn variant<W: StringEnum>(&mut self, key: &'static str) -> Result<W, Self::Error>;
    fn continues(&mut self, key: &'static str) -> Result<Box<Continues>, Self::Error>;
}

pub(super) trait Field<'a>: Sized {
    type Owned;
    const NULL_IS_VALUE: bool = false;
    fn write<'e>(&'e self, key: &'static str, sink: &mut impl Sink<'e>);
    fn read<S: Source<'a>>(key: &'static str, source: &mut S) -> Result<Self, S::Error>;
    fn into_static(self) -> Self::Owned;
}

/// Implements [`Field`] through the `Sink` and `Source` methods named `$method`.
macro_rules! field {
    ($method:ident, $type:ty => $owned:ty, |$this:ident| $written:expr, $own:expr $(, $extra:item)?) => {
        impl<'a> Field<'a> for $type {
            type Owned = $owned;
            $($extra)?
            #[inline(always)]
            fn write<'e>(&'e self, key: &'static str, sink: &mut impl Sink<'e>) {
                let $this = self;
                sink.$method(key, $written);
            }
            #[inline(always)]
            fn read<S: Source<'a>>(key: &'static str, source: &mut S) -> Result<Self, S::Error> {
                source.$method(key)
            }
            fn into_static(self) -> $owned {
                let $this = self;
                $own
            }
        }
    };
}
pub(super) use field;

field!(name, Cow<'a, str> => Cow<'static, str>, |it| it, Cow::Owned(it.into_owned()));
field!(json, Json<'a> => Json<'static>, |it| it, it.into_owned(), const NULL_IS_VALUE: bool = true;);
field!(number, u64 => u64, |it| *it, it);
field!(flag, bool => bool, |it| *it, it);
field!(continues, Box<Continues> => Box<Continues>, |it| it, it);

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    type Owned = Option<T::Owned>;

    #[inline(always)]
    fn write<'e>(&'e self, key: &'static str, sink: &mut impl Sink<'e>) {
        sink.optional(self.is_some());
        if let Some(value) = self {
            value.write(key, sink);
        }
    }

    #[inline(always)]
    fn read<S: Source<'a>>(key: &'static str, source: &mut S) -> Result<Self, S::Error> {
        if source.is_present(key, T::NULL_IS_VALUE)? {
            T::read(key, source).map(Some)
        } else {
            Ok(None)
        }
    }

    fn into_static(self) -> Self::Owned {
        self.map(T::into_static)
    }
}
