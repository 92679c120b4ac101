//! One device's load: fill the memory, run kernels for the duration, and verify the memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::account::DeviceAccount;
use super::engine::{Block, Device, Direction, Engine, KernelTime, VECTOR};
use super::options::{Arguments, Touch};
use super::plan::Load;

/// The kernel time between two checks of the clock: much longer than a launch, and short enough for Ctrl-C.
const SLICE: Duration = Duration::from_millis(20);
/// The vectors in one copy: 16 MiB.
const COPY_VECTORS: usize = 1 << 20;
const WORDS: usize = VECTOR / size_of::<u32>();

pub fn run(load: Load, options: &Arguments, stop: &AtomicBool) -> Result<DeviceAccount> {
    let Load { device: Device { name, model, runtime, local_id, .. }, mut engine, vectors } = load;
    let (max_block_bytes, max_passes) = engine.limits();
    let block = (max_block_bytes / VECTOR).min(vectors);
    let allocate = |start| Block::new(&mut *engine, options.memory, block.min(vectors - start) * VECTOR);
    let blocks = (0..vectors).step_by(block).map(allocate).collect::<Result<_>>()?;
    let size_bytes = (vectors * VECTOR) as u64;
    let account = DeviceAccount { device: name, model, runtime, local_id, size_bytes, ..Default::default() };
    let mut work =
        Work { engine, blocks, account, stop, vectors, block, swept: 0, stride: 1 << 16, rounds: 64 };
    if options.touch != Touch::None {
        work.fill()?;
    }
    let began = Instant::now();
    while options.touch == Touch::Once && work.swept < vectors && !work.is_stopped() {
        work.sweep(1)?;
    }
    while !work.is_stopped() && began.elapsed() < options.duration {
        let ahead = work.account.kernel_seconds / options.duty - began.elapsed().as_secs_f64();
        if options.duty == 0.0 || options.duty < 1.0 && ahead > 0.0 {
            std::thread::sleep(Duration::try_from_secs_f64(ahead).unwrap_or(SLICE).min(SLICE));
        } else if options.touch == Touch::Continuous {
            work.sweep(max_passes)?;
        } else {
            work.spin()?;
        }
    }
    work.account.seconds = began.elapsed().as_secs_f64();
    if options.touch != Touch::None {
        work.verify()?;
    }
    let bandwidth = Some(work.account.touched_bytes as f64 / work.account.touch_seconds);
    Ok(DeviceAccount { bandwidth_bytes_per_second: bandwidth.filter(|it| it.is_finite()), ..work.account })
}

struct Work<'a> {
    engine: Box<dyn Engine>,
    blocks: Vec<Block>,
    account: DeviceAccount,
    stop: &'a AtomicBool,
    /// The memory's size, and that of each block but the last.
    vectors: usize,
    block: usize,
    /// How many vectors the kernels have swept, over all passes.
    swept: usize,
    /// The estimated vectors to sweep, and rounds to spin, that take one [`SLICE`].
    stride: usize,
    rounds: usize,
}

impl Work<'_> {
    fn is_stopped(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Up to `max` vectors from the `at`th of the whole memory: their block, their start in it and their number.
    fn range(&self, at: usize, max: usize) -> (usize, usize, usize) {
        let start = at % self.block;
        (at / self.block, start, max.min(self.block - start).min(self.vectors - at))
    }

    /// The words that a range should hold after the kernels so far.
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
            let (block, start, count) = self.range(at, COPY_VECTORS);
            let (mut words, began) = (Vec::from_iter(self.expected(at, count)), Instant::now());
            if self.blocks[block].copy(&*self.engine, Direction::ToDevice, start, &mut words)? {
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
            let (block, start, count) = self.range(at, COPY_VECTORS);
            words.resize(count * WORDS, 0);
            let began = Instant::now();
            if self.blocks[block].copy(&*self.engine, Direction::ToHost, start, &mut words)? {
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

    fn sweep(&mut self, max_passes: usize) -> Result<()> {
        let (block, start, count) = self.range(self.swept % self.vectors, self.stride);
        let is_whole = count == self.vectors;
        let passes = if is_whole { (self.stride / self.vectors).clamp(1, max_passes) } else { 1 };
        let (timed, done) = (self.engine.sweep(&self.blocks[block], start, count, passes)?, count * passes);
        self.swept += done;
        self.account.touched_bytes += 2 * (done * VECTOR) as u64;
        self.account.touch_seconds += timed.time.as_secs_f64();
        self.stride = self.record(&timed, done, self.stride).max(1 << 10);
        Ok(())
    }

    fn spin(&mut self) -> Result<()> {
        let timed = self.engine.spin(self.rounds.try_into()?)?;
        self.rounds = self.record(&timed, self.rounds, self.rounds).clamp(1, u32::MAX as usize);
        Ok(())
    }

    /// Records kernels that did `done` of the `planned` work, and returns the work for the next slice.
    fn record(&mut self, timed: &KernelTime, done: usize, planned: usize) -> usize {
        self.account.kernels += timed.kernels;
        self.account.kernel_seconds += timed.time.as_secs_f64();
        let fitting = done as u128 * SLICE.as_nanos() / timed.time.as_nanos().max(1);
        usize::try_from(fitting).unwrap_or(usize::MAX).clamp(planned / 2, planned.saturating_mul(4))
    }
}
