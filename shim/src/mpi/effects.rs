//! What a call does to the rank's messages, requests and communicators.

/// The variant also tells where the call's arguments are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// The call is not modelled.
    Opaque,
    /// A poll that is not modelled.
    OtherPoll,
    Initialize,
    Finish,
    OpenSession,
    CloseSession,
    Abort,
    Send(Mode, When),
    Receive(When),
    /// A send and a receive.
    Exchange(When),
    /// An immediate probe is a poll.
    Probe(When),
    MatchedProbe(When),
    ReceiveMatched,
    Start(Of),
    Wait(Of),
    Test(Of),
    /// A test that leaves its request as it is.
    GetStatus,
    Cancel,
    FreeRequest,
    Collective(When),
    /// A collective with a root.
    Rooted(When),
    /// A collective that makes a communicator of some of its members.
    Create,
    /// A collective that makes a communicator of the same members in the same order.
    Duplicate(When),
    Rename,
    /// Its first argument is an error handler. Nothing of the call is recorded.
    AddHandler,
    Free,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

/// Any call but a blocking one or a probe gives a request in its last argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    Blocking,
    Immediate,
    Persistent,
}

/// Which of its requests a call acts on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Of {
    One,
    All,
    Any,
    Several,
}

impl Effect {
    /// Calls that only keep books count as useful time, like queries.
    #[inline(always)]
    pub const fn is_timed(self) -> bool {
        !matches!(
            self,
            Self::Send(_, When::Persistent)
                | Self::Receive(When::Persistent)
                | Self::FreeRequest
                | Self::Rename
                | Self::AddHandler
                | Self::Abort
        )
    }

    pub const fn is_setup(self) -> bool {
        matches!(self, Self::Initialize | Self::Finish | Self::OpenSession | Self::CloseSession)
    }

    #[inline(always)]
    pub const fn is_poll(self) -> bool {
        matches!(
            self,
            Self::OtherPoll
                | Self::Probe(When::Immediate)
                | Self::MatchedProbe(When::Immediate)
                | Self::Test(_)
                | Self::GetStatus
        )
    }
}
