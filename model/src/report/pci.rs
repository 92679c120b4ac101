//! PCI addresses.

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// A PCI address, packed as in a segment's device table. It prints as sysfs does: `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[display("{:04x}:{:02x}:{:02x}.{}", _0 >> 16, _0 >> 8 & 0xff, _0 >> 3 & 0x1f, _0 & 7)]
pub struct PciAddress(u64);

impl PciAddress {
    /// From the domain in bits 16 to 47, the bus in 8 to 15, the device in 3 to 7 and the function in 0 to 2.
    pub fn from_packed(packed: u64) -> Option<Self> {
        (packed >> 48 == 0).then_some(Self(packed))
    }

    /// Function 0 of the same device.
    pub fn first_function(self) -> Self {
        Self(self.0 & !7)
    }

    /// The number after the dot.
    pub fn function(self) -> u64 {
        self.0 & 7
    }

    /// Reads `domain:bus:device.function` in hexadecimal of either case. The domain may be left out.
    pub fn parse(text: &str) -> Option<Self> {
        let field = |text: &str, bits: u32| {
            let digits = text.bytes().all(|byte| byte.is_ascii_hexdigit());
            u64::from_str_radix(text, 16).ok().filter(|value| digits && value >> bits == 0)
        };
        let (rest, function) = text.split_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self(
            field(domain, 32)? << 16 | field(bus, 8)? << 8 | field(device, 5)? << 3 | field(function, 3)?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::PciAddress;

    #[test]
    fn every_spelling_prints_as_sysfs_does() {
        for text in ["0000:3b:1f.7", "00000000:3B:1F.7", "3b:1f.7"] {
            assert_eq!(PciAddress::parse(text).unwrap().to_string(), "0000:3b:1f.7");
        }
        assert_eq!(PciAddress::from_packed(0x1_0002_c108).unwrap().to_string(), "10002:c1:01.0");
    }

    #[test]
    fn what_is_no_address_is_refused() {
        for text in ["", "0", "3b:00", "3b:20.0", "3b:00.8", "100:00.0", "+3b:00.0", "0:0:3b:00.0"] {
            assert_eq!(PciAddress::parse(text), None, "{text}");
        }
        assert_eq!(PciAddress::from_packed(u64::MAX), None);
    }
}
