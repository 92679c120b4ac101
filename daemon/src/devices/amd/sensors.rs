//! A card's sensors and counts of errors.

use std::path::{Path, PathBuf};

use super::metrics::{Metrics, Residencies};
use crate::devices::driver;
use crate::devices::readings::{MemoryHealth, ReadError, Result, Sensors, Throttle, or_else};
use crate::devices::sysfs::{contents, entries, number, text};

/// The unit of the energy counter is 2^-16 J.
const COUNTS_PER_JOULE: f64 = 65_536.0;

/// The groups of bits in `indep_throttle_status`: power and current, temperature, and the rest.
const THROTTLES: [(u64, Throttle); 3] =
    [(0xffff_ffff, Throttle::PowerCap), (0xff_ffff << 32, Throttle::Thermal), (0xff << 56, Throttle::Other)];

/// Firmware leaves throttle bits set on a GPU that is both less busy and cooler than this.
const IDLE_UTILIZATION: f64 = 0.05;
const IDLE_CELSIUS: f64 = 70.0;

/// What the latest readings of a card have shown.
#[derive(Clone, Copy, Default)]
pub struct CardHistory {
    pub is_apu: bool,
    residencies: Option<Residencies>,
}

/// `awake` is an error if reading would wake the card.
pub fn sensors(dir: &Path, awake: &Result<()>, earlier: &mut CardHistory) -> Sensors {
    let hwmon = hwmon(dir);
    let read = |dir: &Path, file: &str| awake.clone().and_then(|()| number(&dir.join(file)));
    let either = |first, second| or_else(read(&hwmon, first), || read(&hwmon, second));
    let clock = |file| read(&hwmon, file).and_then(|raw| driver::hertz(raw, 1.0));
    let metrics = Metrics(awake.clone().and_then(|()| contents(&dir.join("gpu_metrics"))));
    earlier.is_apu |= metrics.is_of_apu();
    let before = std::mem::replace(&mut earlier.residencies, metrics.residencies().ok());
    let by_residencies = || {
        let now = metrics.residencies()?;
        let before = before.ok_or_else(|| ReadError::stale("it takes two readings"))?;
        let grew = |index: usize| now[index] > before[index];
        let reasons =
            [(grew(1), Throttle::PowerCap), ([0, 2, 3, 4].into_iter().any(grew), Throttle::Thermal)];
        Ok(reasons.iter().filter(|it| it.0).map(|it| it.1).collect())
    };
    // The kernel keeps these counts itself, so reading them does not wake the card. An APU's own memory is only
    // a small part of what it can use.
    let memory = |kind: &str| {
        let count = |pool| driver::bytes(number(&dir.join(format!("mem_info_{pool}_{kind}")))?);
        Ok(count("vram")?.saturating_add(if earlier.is_apu { count("gtt")? } else { 0 }))
    };
    let utilization = read(dir, "gpu_busy_percent").and_then(driver::fraction);
    // The edge sensor, or the junction on a card that has none.
    let temperature_celsius = either("temp1_input", "temp2_input").and_then(|raw| driver::celsius(raw, 1e3));
    let is_at_rest = utilization.as_ref().is_ok_and(|&busy| busy < IDLE_UTILIZATION)
        && temperature_celsius.as_ref().is_ok_and(|&heat| heat < IDLE_CELSIUS);
    let by_bits = metrics.throttles().and_then(driver::mask).map(|mask| {
        let active = THROTTLES.iter().filter(|(bits, _)| mask & bits != 0 && !is_at_rest);
        active.map(|(_, reason)| *reason).collect()
    });
    Sensors {
        utilization,
        temperature_celsius,
        memory_used_bytes: memory("used"),
        memory_total_bytes: memory("total"),
        power_watts: either("power1_average", "power1_input").and_then(|raw| driver::watts(raw, 1e6)),
        power_limit_watts: read(&hwmon, "power1_cap").and_then(|raw| driver::watts(raw, 1e6)),
        energy_joules: metrics.energy().and_then(|raw| driver::joules(raw, COUNTS_PER_JOULE)),
        memory_activity: read(dir, "mem_busy_percent").and_then(driver::fraction),
        sm_clock_hertz: clock("freq1_input"),
        memory_clock_hertz: clock("freq2_input"),
        throttles: or_else(by_bits, by_residencies),
        ..Sensors::none(&ReadError::unsupported("AMD's driver does not offer it"))
    }
}

/// Whether this is one of the two dies of an MI250 or MI250X.
pub fn is_die(dir: &Path) -> bool {
    text(&dir.join("device")).is_ok_and(|id| ["0x7408", "0x740c"].contains(&id.as_str()))
}

/// Whether this is the die without a power sensor. That of the other measures both.
pub fn is_second_die(dir: &Path) -> bool {
    is_die(dir) && or_else(number(&hwmon(dir).join("power1_cap")), || Ok(0)) == Ok(0)
}

fn hwmon(dir: &Path) -> PathBuf {
    let all = entries(&dir.join("hwmon"), "hwmon").unwrap_or_default();
    all.into_iter().next().map_or_else(|| dir.join("hwmon"), |(_, dir)| dir)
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
        let words =
            ["\0\0\x01\x03", "\0\0\x01\x04", "\0\0\x01\x05", "\0\0\x01\x09", "\0", "\0\0\0\0\0\0\0\0", "@"];
        let metrics = gputally_fuzz::text(input, &words);
        std::fs::write(dir.path().join("gpu_metrics"), &metrics).unwrap();
        let Sensors { energy_joules: energy, throttles, .. } =
            sensors(dir.path(), &Ok(()), &mut CardHistory::default());
        let revision = metrics.get(2..4).filter(|it| it[0] == 1).map(|it| it[1]);
        assert!(energy.is_err() || matches!(revision, Some(4..=9)));
        assert!(energy.ok().is_none_or(|joules| (0.0..1e15).contains(&joules)));
        assert!(throttles.is_err() || revision == Some(3) && metrics.len() >= 120);
    });
}
