//! One device's load: fill the memory, run kernels for the duration, and check what they left.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::account::DeviceAccount;
use super::engine::{Engine, Ran, Stretch, VECTOR};
use super::plan::Load;
use super::{Arguments, Touch};

/// The time of kernels between two looks at the clock. It dwarfs a launch, and keeps Ctrl-C prompt.
const SLICE: Duration = Duration::from_millis(20);
/// The vectors in one copy: 16 MiB.
const PIECE: usize = 1 << 20;
const WORDS: usize = VECTOR / size_of::<u32>();

pub fn run(
    Load { device, mut engine, vectors }: Load,
    wish: &Arguments,
    stop: &AtomicBool,
) -> Result<DeviceAccount> {
    let block = (engine.largest_block() / VECTOR).min(vectors);
    for start in (0..vectors).step_by(block) {
        engine.add_block(wish.memory, block.min(vectors - start) * VECTOR)?;
    }
    let account = DeviceAccount::new(&device, vectors * VECTOR);
    let mut work = Work { engine, account, stop, vectors, block, swept: 0, stride: 1 << 16, rounds: 64 };
    if wish.touch != Touch::None {
        work.fill()?;
    }
    let began = Instant::now();
    while wish.touch == Touch::Once && work.swept < vectors && !work.is_stopped() {
        work.sweep(1)?;
    }
    while !work.is_stopped() && began.elapsed() < wish.duration {
        let ahead = work.account.kernel_seconds / wish.duty - began.elapsed().as_secs_f64();
        if wish.duty == 0.0 || wish.duty < 1.0 && ahead > 0.0 {
            std::thread::sleep(Duration::try_from_secs_f64(ahead).unwrap_or(SLICE).min(SLICE));
        } else if wish.touch == Touch::Continuous {
            work.sweep(work.engine.most_passes())?;
        } else {
            work.spin()?;
        }
    }
    work.account.seconds = began.elapsed().as_secs_f64();
    if wish.touch != Touch::None {
        work.verify()?;
    }
    Ok(work.account.with_bandwidth())
}

struct Work<'a> {
    engine: Box<dyn Engine>,
    account: DeviceAccount,
    stop: &'a AtomicBool,
    /// The memory's size, and that of each block but the last.
    vectors: usize,
    block: usize,
    /// The vectors that kernels have gone over, round and round.
    swept: usize,
    /// The vectors and the rounds that take a slice, as far as is known.
    stride: usize,
    rounds: usize,
}

impl Work<'_> {
    fn is_stopped(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Up to `most` vectors from the `at`th of the whole memory.
    fn stretch(&self, at: usize, most: usize) -> Stretch {
        let start = at % self.block;
        Stretch { block: at / self.block, start, count: most.min(self.block - start).min(self.vectors - at) }
    }

    /// What a piece's words hold once the kernels so far have been over them.
    fn expected(&self, at: usize, count: usize) -> impl Iterator<Item = u32> + use<> {
        let (passes, ahead) = (self.swept / self.vectors, self.swept % self.vectors * WORDS);
        #[allow(clippy::cast_possible_truncation, reason = "words wrap")]
        (at * WORDS..(at + count) * WORDS).map(move |word| {
            word.wrapping_mul(0x9E37_79B1).wrapping_add(passes + usize::from(word < ahead)) as u32
        })
    }

    fn fill(&mut self) -> Result<()> {
        let mut at = 0;
        while at < self.vectors && !self.is_stopped() {
            let Stretch { block, start, count } = self.stretch(at, PIECE);
            let (words, began) = (Vec::from_iter(self.expected(at, count)), Instant::now());
            if self.engine.write(block, start, &words)? {
                self.account.host_to_device_bytes += (count * VECTOR) as u64;
                self.account.host_to_device_seconds += began.elapsed().as_secs_f64();
            }
            at += count;
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<()> {
        let (mut at, mut wrong, mut words) = (0, 0, Vec::new());
        while at < self.vectors && !self.is_stopped() {
            let Stretch { block, start, count } = self.stretch(at, PIECE);
            words.resize(count * WORDS, 0);
            let began = Instant::now();
            if self.engine.read(block, start, &mut words)? {
                self.account.device_to_host_bytes += (count * VECTOR) as u64;
                self.account.device_to_host_seconds += began.elapsed().as_secs_f64();
            }
            wrong +=
                self.expected(at, count).zip(&words).filter(|(expected, found)| expected != *found).count();
            at += count;
        }
        self.account.wrong_words = (at == self.vectors || wrong > 0).then_some(wrong as u64);
        Ok(())
    }

    fn sweep(&mut self, most_passes: usize) -> Result<()> {
        let stretch = self.stretch(self.swept % self.vectors, self.stride);
        let is_whole = stretch.count == self.vectors;
        let passes = if is_whole { (self.stride / self.vectors).clamp(1, most_passes) } else { 1 };
        let (ran, done) = (self.engine.sweep(stretch, passes)?, stretch.count * passes);
        self.swept += done;
        self.account.touched_bytes += 2 * (done * VECTOR) as u64;
        self.account.touch_seconds += ran.time.as_secs_f64();
        self.stride = self.count(&ran, done, self.stride).max(1 << 10);
        Ok(())
    }

    fn spin(&mut self) -> Result<()> {
        let ran = self.engine.spin(self.rounds.try_into()?)?;
        self.rounds = self.count(&ran, self.rounds, self.rounds).clamp(1, u32::MAX as usize);
        Ok(())
    }

    /// Books kernels that did `done` of the `planned` work, and gives the work for the next slice.
    fn count(&mut self, ran: &Ran, done: usize, planned: usize) -> usize {
        self.account.kernels += ran.kernels;
        self.account.kernel_seconds += ran.time.as_secs_f64();
        let fitting = done as u128 * SLICE.as_nanos() / ran.time.as_nanos().max(1);
        usize::try_from(fitting).unwrap_or(usize::MAX).clamp(planned / 2, planned.saturating_mul(4))
    }
}
