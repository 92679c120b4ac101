//! Pure accounting of host and device time.
