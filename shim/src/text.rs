//! Text without the heap, and without `core::fmt`, which can panic.

use core::ffi::CStr;

/// Up to `N - 1` bytes and a NUL. What does not fit is cut off.
pub struct Text<const N: usize> {
    bytes: [u8; N],
    length: usize,
}

/// A sentence for a status or for the debug output.
pub type Message = Text<256>;

impl<const N: usize> Text<N> {
    pub const fn new() -> Self {
        Self { bytes: [0; N], length: 0 }
    }

    pub fn and(mut self, more: impl AsRef<[u8]>) -> Self {
        let room = self.bytes.get_mut(self.length..N - 1).unwrap_or_default();
        for (place, &byte) in room.iter_mut().zip(more.as_ref()) {
            *place = byte;
            self.length += 1;
        }
        self
    }

    pub fn and_number(self, number: u64) -> Self {
        let mut digits = [0; 20];
        let mut rest = number;
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (rest % 10) as u8;
            rest /= 10;
        }
        let zeros = digits.iter().take(19).take_while(|&&digit| digit == b'0').count();
        self.and(digits.get(zeros..).unwrap_or_default())
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl<const N: usize> AsRef<[u8]> for Text<N> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}

/// Whether `text` holds `part`, which is not empty.
pub fn contains(text: &[u8], part: &[u8]) -> bool {
    !part.is_empty() && text.windows(part.len()).any(|window| window == part)
}

/// A whole decimal number, which may have white space around it.
pub fn number(text: &[u8]) -> Option<u64> {
    let digits = Some(text.trim_ascii()).filter(|digits| !digits.is_empty())?;
    digits.iter().try_fold(0_u64, |value, byte| {
        value.checked_mul(10)?.checked_add(byte.is_ascii_digit().then(|| u64::from(byte - b'0'))?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_to_leave_its_nul() {
        assert_eq!(Text::<8>::new().and("rank ").and_number(1234).as_c_str(), c"rank 12");
        assert_eq!(
            Message::new().and_number(0).and(" ").and_number(u64::MAX).as_ref(),
            b"0 18446744073709551615"
        );
    }

    #[test]
    fn only_whole_numbers_are_numbers() {
        assert_eq!(number(b" 42\n"), Some(42));
        for bad in ["", " ", "-1", "1x", "1 2", "18446744073709551616"] {
            assert_eq!(number(bad.as_bytes()), None, "{bad:?}");
        }
    }
}
