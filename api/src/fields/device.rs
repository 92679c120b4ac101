//! The figures that a driver gives for a GPU, whichever job uses it.

use gputally_proto::v1::Device;

use super::field::{SharedMetric, fields};

const ECC: SharedMetric = (
    "gputally_device_ecc_errors_total",
    "kind",
    "Memory errors since the driver was loaded or the GPU reset",
);

fields! {
    /// The driver's readings.
    READINGS: Device = |gpu|
    BUSY: "Busy", Ratio, "/utilization/value", &gpu.utilization,
        "The share of time in which the GPU was busy", metric("gputally_device_utilization_ratio");
    SM_ACTIVITY: "SM activity", Ratio, "/smActivity/value", &gpu.sm_activity,
        "The share of multiprocessors with work", metric("gputally_device_sm_activity_ratio");
    SM_OCCUPANCY: "SM occupancy", Ratio, "/smOccupancy/value", &gpu.sm_occupancy,
        "Resident warps, as a share of the most that fit", metric("gputally_device_sm_occupancy_ratio");
    TENSOR_ACTIVITY: "Tensor activity", Ratio, "/tensorActivity/value", &gpu.tensor_activity,
        "How busy the tensor cores were", metric("gputally_device_tensor_activity_ratio");
    MEMORY_ACTIVITY: "Memory activity", Ratio, "/memoryActivity/value", &gpu.memory_activity,
        "How busy the GPU's memory was", metric("gputally_device_memory_activity_ratio");
    MEMORY_USED: "Memory used", Bytes, "/memoryUsedBytes/value", &gpu.memory_used_bytes,
        "GPU memory in use", short("Memory"), metric("gputally_device_memory_used_bytes");
    MEMORY_SIZE: "Memory size", Bytes, "/memoryTotalBytes/value", &gpu.memory_total_bytes,
        "GPU memory in all", metric("gputally_device_memory_size_bytes");
    POWER: "Power", Watts, "/powerWatts/value", &gpu.power_watts, "Power draw", metric("gputally_device_power_watts");
    POWER_LIMIT: "Power limit", Watts, "/powerLimitWatts/value", &gpu.power_limit_watts,
        "The most power that the GPU may draw", metric("gputally_device_power_limit_watts");
    ENERGY: "Energy", Joules, "/energyJoules/value", &gpu.energy_joules,
        "Energy used since the daemon first read the GPU", metric("gputally_device_energy_joules_total");
    TEMPERATURE: "Temperature", Celsius, "/temperatureCelsius/value", &gpu.temperature_celsius,
        "The die's temperature", short("Temp"), metric("gputally_device_temperature_celsius");
    SM_CLOCK: "SM clock", Hertz, "/smClockHertz/value", &gpu.sm_clock_hertz,
        "The multiprocessors' clock", metric("gputally_device_sm_clock_hertz");
    MEMORY_CLOCK: "Memory clock", Hertz, "/memoryClockHertz/value", &gpu.memory_clock_hertz,
        "The memory's clock", metric("gputally_device_memory_clock_hertz");
    ECC_CORRECTED: "ECC corrected", Count, "/eccCorrectedErrors/value", &gpu.ecc_corrected_errors,
        "Memory errors that were corrected", series(ECC, "corrected");
    ECC_UNCORRECTED: "ECC uncorrected", Count, "/eccUncorrectedErrors/value", &gpu.ecc_uncorrected_errors,
        "Memory errors that could not be corrected", series(ECC, "uncorrected");
    XIDS: "XIDs", Count, "/xidCount/value", &gpu.xid_count, "XID errors of any code", metric("gputally_device_xids_total");
    PROCESSES: "Processes", Count, "/processCount/value", &gpu.process_count,
        "The processes that the driver lists on the GPU", metric("gputally_device_processes");
}
