//! A card's sensors and counts of errors.

use std::path::Path;

use crate::devices::driver;
use crate::devices::readings::{MemoryHealth, ReadError, Result, Sensors, Throttle, or_else};
use crate::devices::sysfs::{contents, entries, number, text};

/// The unit of the energy counter is 2^-16 J.
const COUNTS_PER_JOULE: f64 = 65_536.0;

/// The groups of bits in `indep_throttle_status`: power and current, temperature, and the rest.
const THROTTLES: [(u64, Throttle); 3] =
    [(0xffff_ffff, Throttle::PowerCap), (0xff_ffff << 32, Throttle::Thermal), (0xff << 56, Throttle::Other)];

/// `awake` is an error if reading would wake the card.
pub fn sensors(dir: &Path, awake: &Result<()>) -> Sensors {
    let hwmon = entries(&dir.join("hwmon"), "hwmon").unwrap_or_default();
    let hwmon = hwmon.into_iter().next().map_or_else(|| dir.join("hwmon"), |(_, dir)| dir);
    let read = |dir: &Path, file: &str| awake.clone().and_then(|()| number(&dir.join(file)));
    let either = |first, second| or_else(read(&hwmon, first), || read(&hwmon, second));
    let clock = |file| read(&hwmon, file).and_then(|raw| driver::hertz(raw, 1.0));
    let metrics = awake.clone().and_then(|()| contents(&dir.join("gpu_metrics")));
    Sensors {
        utilization: read(dir, "gpu_busy_percent").and_then(driver::fraction),
        // The kernel keeps these two counts itself, so reading them does not wake the card.
        memory_used_bytes: number(&dir.join("mem_info_vram_used")).and_then(driver::bytes),
        memory_total_bytes: number(&dir.join("mem_info_vram_total")).and_then(driver::bytes),
        power_watts: either("power1_average", "power1_input").and_then(|raw| driver::watts(raw, 1e6)),
        // The edge sensor, or the junction on a card that has none.
        temperature_celsius: either("temp1_input", "temp2_input").and_then(|raw| driver::celsius(raw, 1e3)),
        power_limit_watts: read(&hwmon, "power1_cap").and_then(|raw| driver::watts(raw, 1e6)),
        // Earlier versions have a counter too, but its unit differs from card to card.
        energy_joules: metrics_field(&metrics, &[(4, 24), (5, 88)])
            .and_then(|raw| driver::joules(raw, COUNTS_PER_JOULE)),
        memory_activity: read(dir, "mem_busy_percent").and_then(driver::fraction),
        sm_clock_hertz: clock("freq1_input"),
        memory_clock_hertz: clock("freq2_input"),
        throttles: metrics_field(&metrics, &[(3, 112)]).and_then(driver::mask).map(|mask| {
            THROTTLES.iter().filter(|(bits, _)| mask & bits != 0).map(|(_, reason)| *reason).collect()
        }),
        ..Sensors::none(&ReadError::unsupported("AMD's driver does not offer it"))
    }
}

/// A 64-bit field of `gpu_metrics`, from its offset in each revision of format 1 that has it.
fn metrics_field(metrics: &Result<Vec<u8>>, offsets: &[(u8, usize)]) -> Result<u64> {
    let metrics = metrics.as_ref().map_err(ReadError::clone)?;
    let offset = offsets.iter().find(|(revision, _)| metrics.get(2..4) == Some(&[1, *revision]));
    let bytes = offset.and_then(|&(_, offset)| metrics.get(offset..)?.first_chunk());
    let missing = || ReadError::unsupported("it is not read from this GPU's version of gpu_metrics");
    bytes.map(|bytes| u64::from_le_bytes(*bytes)).ok_or_else(missing)
}

/// The memory controller's counts, in lines such as `ce: 3`.
pub fn memory_health(dir: &Path) -> MemoryHealth {
    let counts = text(&dir.join("ras/umc_err_count"));
    let count = |kind: &str| {
        let counts = counts.as_ref().map_err(ReadError::clone)?;
        let count = counts.lines().find_map(|line| line.strip_prefix(kind)?.trim().parse::<u64>().ok());
        driver::bytes(
            count.ok_or_else(|| ReadError::stale("the driver gives no counts now, as during a reset"))?,
        )
    };
    MemoryHealth { ecc_corrected: count("ce:"), ecc_uncorrected: count("ue:"), defects: Ok(Vec::new()) }
}

#[test]
fn fuzz_gpu_metrics() {
    let dir = tempfile::tempdir().unwrap();
    gputally_fuzz::explore(2000, |input| {
        let words = ["\0\0\x01\x03", "\0\0\x01\x04", "\0\0\x01\x05", "\0", "\0\0\0\0\0\0\0\0", "@"];
        let metrics = gputally_fuzz::text(input, &words);
        std::fs::write(dir.path().join("gpu_metrics"), &metrics).unwrap();
        let Sensors { energy_joules: energy, throttles, .. } = sensors(dir.path(), &Ok(()));
        let revision = metrics.get(2..4).filter(|it| it[0] == 1).map(|it| it[1]);
        assert!(energy.is_err() || matches!(revision, Some(4 | 5)));
        assert!(energy.ok().is_none_or(|joules| (0.0..1e15).contains(&joules)));
        assert!(throttles.is_err() || revision == Some(3) && metrics.len() >= 120);
    });
}
