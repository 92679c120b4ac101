//! Sums that merge by adding and give windows by subtracting.

use std::time::Duration;

/// A cumulative quantity. Both operations saturate.
pub trait Additive: Copy + Default {
    /// The two together.
    #[must_use]
    fn plus(self, other: Self) -> Self;

    /// What was added since `earlier`.
    #[must_use]
    fn minus(self, earlier: Self) -> Self;
}

macro_rules! saturating {
    ($($name:ty),*) => {$(
        impl Additive for $name {
            fn plus(self, other: Self) -> Self {
                self.saturating_add(other)
            }

            fn minus(self, earlier: Self) -> Self {
                self.saturating_sub(earlier)
            }
        }
    )*};
}
saturating!(u64, Duration);

/// `None` is a quantity that nothing measured. A sum covers the parts that were measured.
impl<T: Additive> Additive for Option<T> {
    fn plus(self, other: Self) -> Self {
        self.map(|own| own.plus(other.unwrap_or_default())).or(other)
    }

    fn minus(self, earlier: Self) -> Self {
        self.map(|own| own.minus(earlier.unwrap_or_default()))
    }
}

/// Declares structs that add and subtract field by field.
macro_rules! additive {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        $vis struct $name {
            $($(#[$doc])* pub $field: $kind,)*
        }

        impl $crate::Additive for $name {
            fn plus(self, other: Self) -> Self {
                Self { $($field: $crate::Additive::plus(self.$field, other.$field),)* }
            }

            fn minus(self, earlier: Self) -> Self {
                Self { $($field: $crate::Additive::minus(self.$field, earlier.$field),)* }
            }
        }
    )*};
}
pub(crate) use additive;

/// `part / whole`, at most 1, or `None` where there is no whole.
pub(crate) fn share(part: Duration, whole: Duration) -> Option<f64> {
    ratio(part.as_secs_f64(), whole.as_secs_f64())
}

/// As [`share`], for fractions.
pub(crate) fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| (part / whole).min(1.0))
}

/// Takes up to `wanted` out of `left`.
pub(crate) fn take(left: &mut Duration, wanted: Duration) -> Duration {
    let taken = wanted.min(*left);
    *left -= taken;
    taken
}
