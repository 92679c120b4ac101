//! A process's environment variables, in which its user can write anything.

/// The bytes of `/proc/PID/environ`.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a>(pub &'a [u8]);

impl<'a> Environment<'a> {
    /// The first definition, as `getenv` gives it, up to any byte that is not UTF-8.
    pub fn get(self, name: &str) -> Option<&'a str> {
        Some(self.bytes(name)?.utf8_chunks().next().map_or("", |chunk| chunk.valid()))
    }

    /// The whole of the first definition.
    pub fn bytes(self, name: &str) -> Option<&'a [u8]> {
        let mut entries = self.0.split(|&byte| byte == 0);
        entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    /// Whether the process has written its title over its variables, as vLLM's and Ray's workers do.
    pub fn is_overwritten(self) -> bool {
        let mut entries = self.0.strip_suffix(b"\0").unwrap_or(self.0).split(|&byte| byte == 0);
        entries.next().is_some_and(|first| !first.contains(&b'=')) || entries.any(<[u8]>::is_empty)
    }

    pub fn number(self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }

    /// AMD's list comes first, since CUDA's indexes into it where both are set.
    pub fn visible_devices(self) -> Option<&'a str> {
        self.get("ROCR_VISIBLE_DEVICES").or(self.get("CUDA_VISIBLE_DEVICES"))
    }

    /// The process's rank and the number of ranks, as the shim would find them.
    pub fn rank(self) -> (Option<u32>, Option<u32>) {
        let found = gputally_abi::launchers::rank(
            |name| name.to_str().is_ok_and(|name| self.get(name).is_some()),
            |name| self.number(name.to_str().ok()?),
        );
        found.map_or((None, None), |(rank, ranks)| (Some(rank), ranks.filter(|&ranks| ranks > 0)))
    }
}

#[test]
fn a_title_overwrites_the_variables() {
    for bytes in ["\0\0\0\0", "Core_0\0\0\0\0", "er\0TH=/bin\0A=1\0", "rank=1\0\0\0\0"] {
        assert!(Environment(bytes.as_bytes()).is_overwritten(), "{bytes:?}");
    }
    assert!(!Environment(b"A=1\0B=\0").is_overwritten());
}
