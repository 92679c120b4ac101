//! The causes for which a segment is refused.

/// Why a segment was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Refusal {
    /// What came on the socket was no registration, or came too slowly.
    BadMessage,
    /// The descriptor is no memfd.
    NotMemfd,
    /// The file can shrink or grow.
    Unsealed,
    /// The file is smaller than any segment.
    Truncated,
    /// The file is larger than any segment.
    Oversized,
    /// The header is not a segment's.
    Garbage,
    /// The ABI version is not one that this daemon reads.
    Version,
    /// The segment belongs to another process or user than its sender.
    NotOwner,
    /// The user has too many segments or connections.
    Limit,
    /// The system did not let the daemon open or map the file.
    Unreadable,
}
