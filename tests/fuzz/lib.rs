//! Runs a test on seeded random inputs, or under `make fuzz` on those that libFuzzer finds.
//!
//! A target is an ordinary unit test named `fuzz_*`, so it reaches private code and CI runs it.

#[cfg(feature = "guided")]
mod guided;

/// The most bytes in an input.
const LONGEST: usize = 1024;

/// Calls `check` with inputs: with as many as `rounds` unless libFuzzer chooses them.
pub fn explore(rounds: u64, check: impl Fn(&[u8])) {
    #[cfg(feature = "guided")]
    if let Ok(arguments) = std::env::var("FUZZ_ARGUMENTS") {
        guided::run(&format!("fuzz -max_len={LONGEST} {arguments}"), &check);
    }
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        let length = random.usize(..=LONGEST) >> random.u8(..9);
        check(&std::iter::repeat_with(|| random.u8(..)).take(length).collect::<Vec<_>>());
    }
}

/// Text in which most bytes of the input stand for one of the `words`, and the others take the next byte as it is.
pub fn text(input: &[u8], words: &[&str]) -> Vec<u8> {
    let (mut input, mut text) = (input.iter(), Vec::new());
    while let Some(&byte) = input.next() {
        match byte {
            0..16 => text.extend(input.next()),
            _ => text.extend(words[usize::from(byte) % words.len()].bytes()),
        }
    }
    text
}
