//! Conversions in both directions, declared as tables of fields.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use pbjson_types::Timestamp;

use super::scalar::{decode_seconds, decode_timestamp, timestamp};

/// A type of the model that the API carries as an `M`.
pub trait Wire<M> {
    /// The API's form of the value.
    fn encode(&self) -> M;
    /// The inverse of [`Self::encode`].
    fn decode(message: &M) -> Self;
}

impl<T: Wire<M>, M> Wire<Option<M>> for Option<T> {
    fn encode(&self) -> Option<M> {
        self.as_ref().map(T::encode)
    }

    fn decode(message: &Option<M>) -> Self {
        message.as_ref().map(T::decode)
    }
}

impl<T: Wire<M>, M> Wire<Vec<M>> for Vec<T> {
    fn encode(&self) -> Vec<M> {
        self.iter().map(T::encode).collect()
    }

    fn decode(messages: &Vec<M>) -> Self {
        messages.iter().map(T::decode).collect()
    }
}

/// Implements [`Wire`] by two functions. An entry is `model type => API type: encoder, decoder;`.
macro_rules! conversions {
    ($($model:ty => $message:ty: $encode:expr, $decode:expr;)+) => {$(
        impl $crate::wire::Wire<$message> for $model {
            fn encode(&self) -> $message {
                let encode: fn(&Self) -> $message = $encode;
                encode(self)
            }

            fn decode(message: &$message) -> Self {
                let decode: fn(&$message) -> Self = $decode;
                decode(message)
            }
        }
    )+};
}
pub(super) use conversions;

conversions! {
    bool => bool: Clone::clone, Clone::clone;
    u32 => u32: Clone::clone, Clone::clone;
    u64 => u64: Clone::clone, Clone::clone;
    f64 => f64: Clone::clone, Clone::clone;
    String => String: Clone::clone, Clone::clone;
    Arc<str> => String: ToString::to_string, |text| text.as_str().into();
    Duration => f64: Duration::as_secs_f64, |seconds| decode_seconds(*seconds);
    SystemTime => Timestamp: |time| timestamp(*time), |time| decode_timestamp(*time);
    SystemTime => Option<Timestamp>: |time| Some(timestamp(*time)), |time| decode_timestamp(time.unwrap_or_default());
    // The API has an empty text for none.
    Option<String> => String: |text| text.clone().unwrap_or_default(), |text| (!text.is_empty()).then(|| text.clone());
    Option<Arc<str>> => String:
        |text| text.as_deref().unwrap_or_default().into(), |text| (!text.is_empty()).then(|| text.as_str().into());
}

/// Implements [`Wire`] between structs and messages, field by field. A field is `name`, or `model's name: API's name`.
/// The list must have every field of both, except for one that the caller sets in the message.
macro_rules! messages {
    ($($model:ty => pb::$message:ident { $($field:ident $(: $renamed:ident)?),+ } $(except $other:ident)?;)+) => {
        $crate::wire::convert::conversions! {$(
            $model => pb::$message:
                |Self { $($field),+ }| {
                    $(let $field = $crate::wire::Wire::encode($field);)+
                    pb::$message { $($($renamed:)? $field,)+ $($other: None)? }
                },
                |pb::$message { $($($renamed:)? $field,)+ $($other: _)? }| {
                    Self { $($field: $crate::wire::Wire::decode($field)),+ }
                };
            // A message that is left out reads as an empty one.
            $model => Option<pb::$message>:
                |value| Some($crate::wire::Wire::encode(value)),
                |message| $crate::wire::Wire::decode(message.as_ref().unwrap_or(&pb::$message::default()));
        )+}
    };
}
pub(super) use messages;

/// Implements [`Wire`] between enums whose variants have the same names. The first is the API's `Unspecified`.
macro_rules! enums {
    ($($model:ty => pb::$wire:ident { $unspecified:ident; $($variant:ident),+ };)+) => {
        $crate::wire::convert::conversions! {$(
            $model => i32:
                |value| i32::from(match value {
                    Self::$unspecified => pb::$wire::Unspecified,
                    $(Self::$variant => pb::$wire::$variant,)+
                }),
                |number| match pb::$wire::try_from(*number).unwrap_or_default() {
                    pb::$wire::Unspecified => Self::$unspecified,
                    $(pb::$wire::$variant => Self::$variant,)+
                };
        )+}
    };
}
pub(super) use enums;
