//! The numbers that have a meaning in a segment. A released number never changes its meaning, and
//! a reader passes over those that it does not know.

macro_rules! codes {
    ($($(#[$meta:meta])* enum $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(u8)]
        pub enum $name {
            $($(#[$doc])* $variant = $code,)*
        }

        impl $name {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The value that `code` stands for, if any.
            #[inline]
            pub const fn from_code(code: u64) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}
pub(crate) use codes;

codes! {
    /// What a segment's ticks count.
    enum ClockKind {
        /// Nanoseconds on `CLOCK_MONOTONIC`.
        Monotonic = 1,
        /// The processor's cycle counter, whose rate the reader measures for itself.
        Cycles = 2,
    }

    /// How much a process measures: `GPUTALLY_LEVEL`. At `off` there is no segment.
    enum Level {
        /// Host states only.
        States = 1,
        /// Host states and device activity.
        Full = 2,
    }

    /// What a thread is doing. The outermost call decides.
    enum State {
        /// Outside every runtime. Its totals stay zero: useful time is what the others leave.
        Useful = 0,
        /// In an MPI call.
        Mpi = 1,
        /// In `MPI_Init` or `MPI_Finalize`, which lie outside a rank's measured span.
        MpiSetup = 2,
        /// Launching a kernel.
        GpuLaunch = 3,
        /// Copying, filling or mapping device memory.
        GpuCopy = 4,
        /// Waiting for a device, or polling it.
        GpuSync = 5,
        /// Allocating or freeing.
        GpuMemory = 6,
        /// In any other call of a GPU runtime.
        GpuOther = 7,
        /// An OpenMP worker outside any parallel region.
        OpenMpSerialIdle = 8,
        /// Waiting at an OpenMP barrier.
        OpenMpBarrier = 9,
        /// In OpenMP's scheduling.
        OpenMpScheduling = 10,
        /// Waiting for the node's GPU start-up lock.
        StartupLock = 11,
        /// Waiting for an OpenMP lock, or to enter a `critical`, `ordered` or `atomic` section.
        OpenMpLock = 12,
        /// Compiling, linking or loading kernels.
        GpuCompile = 13,
    }

    /// How a thread slot counts.
    enum Role {
        /// Folds into the process's main lane.
        Plain = 0,
        /// An OpenMP worker, which is a lane of its own.
        Worker = 1,
    }

    /// A runtime, and the shim's adapter for it.
    enum Runtime {
        /// MPI.
        Mpi = 0,
        /// OpenCL.
        OpenCl = 1,
        /// CUDA.
        Cuda = 2,
        /// HIP.
        Hip = 3,
        /// OpenMP on the host, and its offload.
        OpenMp = 4,
    }

    /// How an adapter fares. An adapter whose runtime was never used has no status.
    enum Status {
        /// The adapter measures all that the level asks for.
        Active = 1,
        /// The adapter measures, but misses something that the reason names.
        Partial = 2,
        /// The adapter could not start, or has stopped after an error.
        Failed = 3,
        /// The adapter left the runtime's hook to another tool.
        SteppedAside = 4,
    }

    /// A moment in a process's life, in ticks. Zero until it happens.
    enum Moment {
        /// The first runtime call.
        FirstCall = 0,
        /// `MPI_Init` or `MPI_Session_init` was first called.
        InitCalled = 1,
        /// That call returned. Published after every used slot's `SpanTotals::at_begin`.
        SpanBegan = 2,
        /// The call that ends the last use of MPI was made. Published after every used slot's `SpanTotals::at_end`,
        /// and cleared if a session is started later.
        SpanEnded = 3,
        /// The process ran its exit handlers, or called `_exit`. Later handlers may still call a runtime.
        Exited = 4,
    }

    /// How a process said that it would end.
    enum Exit {
        /// By `exit` or its like.
        Code = 1,
        /// By `MPI_Abort`.
        Aborted = 2,
    }

    /// A count for a whole process.
    enum Tally {
        /// Threads that went unmeasured, for want of a slot or of a clock.
        DroppedThreads = 0,
        /// Devices for which the table had no room.
        DroppedDevices = 1,
        /// Records that a vendor library dropped. Their work is in no count.
        DroppedRecords = 2,
        /// Begins of regions that had no name, or for which the table had no room.
        DroppedRegions = 3,
        /// Regions that were ended without having begun.
        UnmatchedRegions = 4,
        /// Bytes of pinned host memory now. The only tally that can fall.
        PinnedBytes = 5,
        /// The most bytes of pinned host memory at once.
        PeakPinnedBytes = 6,
        /// MPI calls whose buffer was device memory.
        MpiDeviceBufferCalls = 7,
        /// Pinned allocations for which there was no room, so that their bytes are missing.
        DroppedPinned = 8,
        /// Regions whose names were too long, and were shortened.
        ShortenedRegions = 12,
        /// Commands that were launched in regions, but are in no region's figures.
        UntaggedCommands = 13,
        /// Visits to regions that are counted but not timed, as another thread was updating the region.
        UntimedVisits = 14,
    }

    /// A kind of device activity.
    enum Work {
        /// A kernel that computes.
        Kernel = 0,
        /// A kernel of a collective operation.
        Collective = 1,
        /// A copy, or a mapping.
        Copy = 2,
        /// A memset or a fill.
        Fill = 3,
    }

    /// A count of bytes on a device.
    enum Bytes {
        /// Copied from the host.
        HostToDevice = 0,
        /// Copied to the host.
        DeviceToHost = 1,
        /// Copied within a device or between two.
        DeviceToDevice = 2,
        /// The part of `DeviceToDevice` that went between two devices.
        PeerToPeer = 3,
        /// Set by memsets and fills.
        Filled = 4,
        /// Of all copied bytes, those whose call waited for the copy.
        Synchronous = 5,
        /// Of all copied bytes, those whose call did not wait.
        Asynchronous = 6,
        /// Of all copied bytes, those from or to pageable host memory.
        Pageable = 7,
        /// Of all copied bytes, those from or to pinned host memory.
        Pinned = 8,
        /// Of all copied bytes, those from or to managed memory.
        Managed = 9,
        /// Moved to the device by unified-memory migration. No part of the copied bytes.
        MigratedToDevice = 10,
        /// Moved to the host by unified-memory migration. No part of the copied bytes.
        MigratedToHost = 11,
    }
}

/// Bits of `Header::flags`.
pub mod process_flag {
    /// The process holds an open-file-description write lock on the segment. The kernel frees it
    /// with the last descriptor and mapping, so a living process without it has called `exec`.
    pub const LOCKED: u64 = 1;
    /// Pinned host memory is being counted.
    pub const COUNTS_PINNED: u64 = 1 << 1;
    /// MPI calls on device buffers are being counted.
    pub const COUNTS_DEVICE_BUFFERS: u64 = 1 << 2;
    /// `MPI_Comm_spawn` started the process, so its rank counts in a world of its own.
    pub const SPAWNED: u64 = 1 << 3;
}

/// Bits of `Device::flags`.
pub mod device_flag {
    /// The identity is written. Until then the entry means nothing.
    pub const READY: u64 = 1;
    /// The process has given the device work, or prepared to, rather than just seen it.
    pub const USED: u64 = 1 << 1;
    /// The device's work is counted and timed. Without this the counts are unknown, not zero.
    pub const TRACED: u64 = 1 << 2;
    /// `submitted` and `completed` match one to one, so their equality means that nothing is in flight.
    pub const PAIRS_WORK: u64 = 1 << 3;
    /// `uuid` is valid.
    pub const HAS_UUID: u64 = 1 << 4;
    /// `pci` is valid.
    pub const HAS_PCI: u64 = 1 << 5;
    /// Bytes are split into synchronous and asynchronous, and by kind of memory.
    pub const SPLITS_BYTES: u64 = 1 << 6;
    /// Unified-memory migrations are counted.
    pub const COUNTS_MIGRATIONS: u64 = 1 << 7;
}
