//! What a job did on one device.

use std::time::Duration;

use crate::Additive;
use crate::additive::{additive, share, take};

additive! {
    /// Time for which a device was busy. Each moment counts once, for the first field that applies.
    pub struct Busy {
        /// A kernel ran.
        kernel: Duration,
        /// A collective kernel ran.
        collective: Duration,
        /// A copy or a fill ran.
        copy: Duration,
    }

    /// How a device spent a span. `busy`, [`Self::idle`] and [`Self::unknown`] add up to `span`.
    pub struct DeviceTime {
        /// The job's span, or the window.
        span: Duration,
        /// All the work that was seen.
        busy: Busy,
        /// The part of the span for which intervals may be missing. Efficiencies leave it out.
        incomplete: Duration,
        /// The part of `busy` that lies in `incomplete`.
        busy_while_incomplete: Busy,
        /// How much of `busy` rests on summed durations rather than on a union, and so may be too high.
        estimated: Duration,
    }

    /// Exact counts of a device's work.
    pub struct DeviceCounts {
        /// Kernels, without the collective ones.
        kernels: u64,
        /// Collective kernels.
        collectives: u64,
        /// Copies and mappings.
        copies: u64,
        /// Memsets and fills.
        fills: u64,
        /// Of all those, the commands whose times the runtime did not give.
        untimed: u64,
        /// Bytes copied from the host.
        host_to_device_bytes: u64,
        /// Bytes copied to the host.
        device_to_host_bytes: u64,
        /// Bytes copied within a device or between two.
        device_to_device_bytes: u64,
        /// The part of those that went between two devices.
        peer_to_peer_bytes: u64,
        /// Bytes set by memsets and fills.
        filled_bytes: u64,
        /// Copied bytes by kind, where the runtime tells the kinds apart.
        split: Option<ByteSplit>,
        /// Migrated bytes, where they are counted.
        migrations: Option<Migrations>,
    }

    /// Copied bytes, by how they were copied.
    pub struct ByteSplit {
        /// The call waited for the copy.
        synchronous: u64,
        /// The call did not wait.
        asynchronous: u64,
        /// From or to pageable host memory.
        pageable: u64,
        /// From or to pinned host memory.
        pinned: u64,
        /// From or to managed memory.
        managed: u64,
    }

    /// Bytes moved by unified-memory migration.
    pub struct Migrations {
        /// To the device.
        to_device: u64,
        /// To the host.
        to_host: u64,
    }

    /// What the driver said of a device while a job was on it.
    pub struct Samples {
        /// The time for which the device's utilisation is known.
        time: Duration,
        /// The busy part of that.
        busy: Duration,
        /// The job's share of its energy, where it has a counter.
        energy_microjoules: Option<u64>,
    }

    /// A device's time and counts. Both are `None` where no process traced its work.
    pub struct DeviceSums {
        /// How the device spent the span.
        time: Option<DeviceTime>,
        /// What the device ran.
        counts: Option<DeviceCounts>,
    }
}

impl Busy {
    /// Kernel, collective and copy time together.
    pub fn total(&self) -> Duration {
        self.kernel.plus(self.collective).plus(self.copy)
    }

    fn capped(self, mut left: Duration) -> Self {
        Self {
            kernel: take(&mut left, self.kernel),
            collective: take(&mut left, self.collective),
            copy: take(&mut left, self.copy),
        }
    }
}

impl Samples {
    /// The mean utilisation, from 0 to 1, if there was a sample.
    pub fn utilization(&self) -> Option<f64> {
        share(self.busy, self.time)
    }
}

impl DeviceTime {
    /// The part of the span whose intervals are complete.
    pub fn known(&self) -> Duration {
        self.span.minus(self.incomplete)
    }

    /// The work within [`Self::known`].
    pub fn known_busy(&self) -> Busy {
        self.busy.minus(self.busy_while_incomplete).capped(self.known())
    }

    /// Time in which nothing ran, for certain.
    pub fn idle(&self) -> Duration {
        self.known().minus(self.known_busy().total())
    }

    /// Time in which nothing was seen to run, but something may have.
    pub fn unknown(&self) -> Duration {
        self.span.minus(self.busy.total()).minus(self.idle())
    }

    /// These sums over `span`, with estimates capped so that they fit in it.
    pub(crate) fn within(self, span: Duration) -> Self {
        let (busy, incomplete) = (self.busy.capped(span), self.incomplete.min(span));
        let busy_while_incomplete = self.busy_while_incomplete.capped(incomplete);
        Self { span, busy, incomplete, busy_while_incomplete, estimated: self.estimated.min(busy.total()) }
    }
}
