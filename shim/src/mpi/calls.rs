//! The calls that the shim wraps.
//!
//! A row has the call's name and number of arguments in C, its [`Kind`], the set of
//! [forms](super::forms) in which real MPIs have it, and its [`Effect`] if that is modelled.

use super::effects::{Effect, Mode::*, Of::*, When::*};
use super::forms::sets;

/// What a call's arguments mean to us. Positions count from 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Init,
    /// The call made progress only if it set the flag or the count behind this argument.
    Poll(u8),
    /// These arguments are its buffers.
    Data(u8, u8),
    /// So many of its arguments are strings, or arrays of them.
    Strings(u8),
}

impl Kind {
    /// The words that a Fortran caller passes after `ierror`: the length of each string.
    pub const fn lengths(self) -> usize {
        if let Self::Strings(count) = self { count as usize } else { 0 }
    }

    /// Fortran passes no `argc` and `argv`, and adds `ierror`.
    pub const fn words_in_fortran(self, in_c: usize) -> usize {
        in_c + 1 + self.lengths() - if matches!(self, Self::Init) { 2 } else { 0 }
    }
}

/// The tables hold no pointers, so loading the shim relocates nothing for them.
macro_rules! calls {
    ($($name:ident: $words:literal, $kind:expr, $forms:ident $(=> $effect:expr)?;)*) => {
        use Effect::*;
        use Kind::*;

        /// Each call's place in the tables.
        #[allow(dead_code, non_camel_case_types)]
        pub enum Row {
            $($name,)*
        }

        pub const ROWS: usize = [$($words),*].len();
        /// For use in constants only.
        pub const NAMES: [&str; ROWS] = [$(stringify!($name),)*];
        pub static WORDS: [u8; ROWS] = [$($words,)*];
        pub static KINDS: [Kind; ROWS] = [$($kind,)*];
        pub static EFFECTS: [Effect; ROWS] = [$([$($effect,)? Opaque][0],)*];
        pub const FORM_SETS: [u8; ROWS] = [$(sets::$forms,)*];
    };
}

calls! {
    // Start and end
    MPI_Init: 2, Init, BASIC => Initialize;
    MPI_Init_thread: 4, Init, BASIC => Initialize;
    MPI_Finalize: 0, Plain, BASIC => Finish;
    MPI_Session_init: 3, Plain, BASIC => OpenSession;
    MPI_Session_finalize: 1, Plain, BASIC => CloseSession;

    // Point to point
    MPI_Send: 6, Data(0, 0), COUNTED => Send(Standard, Blocking);
    MPI_Bsend: 6, Data(0, 0), COUNTED => Send(Buffered, Blocking);
    MPI_Rsend: 6, Data(0, 0), COUNTED => Send(Standard, Blocking);
    MPI_Ssend: 6, Data(0, 0), COUNTED => Send(Synchronous, Blocking);
    MPI_Recv: 7, Data(0, 0), COUNTED => Receive(Blocking);
    MPI_Mrecv: 5, Data(0, 0), COUNTED => ReceiveMatched;
    MPI_Sendrecv: 12, Data(0, 5), COUNTED => Exchange(Blocking);
    MPI_Sendrecv_replace: 9, Data(0, 0), COUNTED => Exchange(Blocking);
    MPI_Isend: 7, Data(0, 0), COUNTED => Send(Standard, Immediate);
    MPI_Ibsend: 7, Data(0, 0), COUNTED => Send(Buffered, Immediate);
    MPI_Irsend: 7, Data(0, 0), COUNTED => Send(Standard, Immediate);
    MPI_Issend: 7, Data(0, 0), COUNTED => Send(Synchronous, Immediate);
    MPI_Irecv: 7, Data(0, 0), COUNTED => Receive(Immediate);
    MPI_Imrecv: 5, Data(0, 0), COUNTED;
    MPI_Isendrecv: 12, Data(0, 5), RECENT => Exchange(Immediate);
    MPI_Isendrecv_replace: 9, Data(0, 0), RECENT => Exchange(Immediate);
    MPI_Start: 1, Plain, BASIC => Start(One);
    MPI_Startall: 2, Plain, BASIC => Start(All);
    MPI_Pready: 2, Plain, BASIC;
    MPI_Pready_list: 3, Plain, BASIC;
    MPI_Pready_range: 3, Plain, BASIC;
    MPI_Buffer_detach: 2, Plain, DETACH;
    MPI_Cancel: 1, Plain, BASIC => Cancel;

    // Wait, test and probe
    MPI_Wait: 2, Plain, BASIC => Wait(One);
    MPI_Waitall: 3, Plain, BASIC => Wait(All);
    MPI_Waitany: 4, Plain, BASIC => Wait(Any);
    MPI_Waitsome: 5, Plain, BASIC => Wait(Several);
    MPI_Probe: 4, Plain, BASIC => Probe(Blocking);
    MPI_Mprobe: 5, Plain, BASIC => MatchedProbe(Blocking);
    MPI_Test: 3, Poll(1), BASIC => Test(One);
    MPI_Testall: 4, Poll(2), BASIC => Test(All);
    MPI_Testany: 5, Poll(3), BASIC => Test(Any);
    MPI_Testsome: 5, Poll(2), BASIC => Test(Several);
    MPI_Iprobe: 5, Poll(3), BASIC => Probe(Immediate);
    MPI_Improbe: 6, Poll(3), BASIC => MatchedProbe(Immediate);
    MPI_Parrived: 3, Poll(2), BASIC => OtherPoll;
    MPI_Request_get_status: 3, Poll(1), BASIC => GetStatus;

    // Blocking collectives
    MPI_Barrier: 1, Plain, BASIC => Collective(Blocking);
    MPI_Bcast: 5, Data(0, 0), COUNTED => Rooted(Blocking);
    MPI_Gather: 8, Data(0, 3), COUNTED => Rooted(Blocking);
    MPI_Gatherv: 9, Data(0, 3), COUNTED => Rooted(Blocking);
    MPI_Scatter: 8, Data(0, 3), COUNTED => Rooted(Blocking);
    MPI_Scatterv: 9, Data(0, 4), COUNTED => Rooted(Blocking);
    MPI_Allgather: 7, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Allgatherv: 8, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Alltoall: 7, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Alltoallv: 9, Data(0, 4), COUNTED => Collective(Blocking);
    MPI_Alltoallw: 9, Data(0, 4), COUNTED => Collective(Blocking);
    MPI_Reduce: 7, Data(0, 1), COUNTED => Rooted(Blocking);
    MPI_Allreduce: 6, Data(0, 1), COUNTED => Collective(Blocking);
    MPI_Reduce_scatter: 6, Data(0, 1), COUNTED => Collective(Blocking);
    MPI_Reduce_scatter_block: 6, Data(0, 1), COUNTED => Collective(Blocking);
    MPI_Scan: 6, Data(0, 1), COUNTED => Collective(Blocking);
    MPI_Exscan: 6, Data(0, 1), COUNTED => Collective(Blocking);
    MPI_Neighbor_allgather: 7, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Neighbor_allgatherv: 8, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Neighbor_alltoall: 7, Data(0, 3), COUNTED => Collective(Blocking);
    MPI_Neighbor_alltoallv: 9, Data(0, 4), COUNTED => Collective(Blocking);
    MPI_Neighbor_alltoallw: 9, Data(0, 4), COUNTED => Collective(Blocking);

    // Non-blocking collectives
    MPI_Ibarrier: 2, Plain, BASIC => Collective(Immediate);
    MPI_Ibcast: 6, Data(0, 0), COUNTED => Rooted(Immediate);
    MPI_Igather: 9, Data(0, 3), COUNTED => Rooted(Immediate);
    MPI_Igatherv: 10, Data(0, 3), COUNTED => Rooted(Immediate);
    MPI_Iscatter: 9, Data(0, 3), COUNTED => Rooted(Immediate);
    MPI_Iscatterv: 10, Data(0, 4), COUNTED => Rooted(Immediate);
    MPI_Iallgather: 8, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Iallgatherv: 9, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Ialltoall: 8, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Ialltoallv: 10, Data(0, 4), COUNTED => Collective(Immediate);
    MPI_Ialltoallw: 10, Data(0, 4), COUNTED => Collective(Immediate);
    MPI_Ireduce: 8, Data(0, 1), COUNTED => Rooted(Immediate);
    MPI_Iallreduce: 7, Data(0, 1), COUNTED => Collective(Immediate);
    MPI_Ireduce_scatter: 7, Data(0, 1), COUNTED => Collective(Immediate);
    MPI_Ireduce_scatter_block: 7, Data(0, 1), COUNTED => Collective(Immediate);
    MPI_Iscan: 7, Data(0, 1), COUNTED => Collective(Immediate);
    MPI_Iexscan: 7, Data(0, 1), COUNTED => Collective(Immediate);
    MPI_Ineighbor_allgather: 8, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Ineighbor_allgatherv: 9, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Ineighbor_alltoall: 8, Data(0, 3), COUNTED => Collective(Immediate);
    MPI_Ineighbor_alltoallv: 10, Data(0, 4), COUNTED => Collective(Immediate);
    MPI_Ineighbor_alltoallw: 10, Data(0, 4), COUNTED => Collective(Immediate);

    // One-sided
    MPI_Put: 8, Data(0, 0), COUNTED;
    MPI_Get: 8, Data(0, 0), COUNTED;
    MPI_Accumulate: 9, Data(0, 0), COUNTED;
    MPI_Get_accumulate: 12, Data(0, 3), COUNTED;
    MPI_Rput: 9, Data(0, 0), COUNTED;
    MPI_Rget: 9, Data(0, 0), COUNTED;
    MPI_Raccumulate: 10, Data(0, 0), COUNTED;
    MPI_Rget_accumulate: 13, Data(0, 3), COUNTED;
    MPI_Fetch_and_op: 7, Data(0, 1), BUFFER;
    MPI_Compare_and_swap: 7, Data(0, 2), BUFFER;
    MPI_Win_create: 6, Plain, COUNTED;
    MPI_Win_create_dynamic: 3, Plain, BASIC;
    MPI_Win_allocate: 6, Plain, ALLOCATE;
    MPI_Win_allocate_shared: 6, Plain, ALLOCATE;
    MPI_Win_attach: 3, Plain, BUFFER;
    MPI_Win_detach: 2, Plain, BUFFER;
    MPI_Win_free: 1, Plain, BASIC;
    MPI_Win_fence: 2, Plain, BASIC;
    MPI_Win_start: 3, Plain, BASIC;
    MPI_Win_complete: 1, Plain, BASIC;
    MPI_Win_post: 3, Plain, BASIC;
    MPI_Win_wait: 1, Plain, BASIC;
    MPI_Win_test: 2, Poll(1), BASIC => OtherPoll;
    MPI_Win_lock: 4, Plain, BASIC;
    MPI_Win_lock_all: 2, Plain, BASIC;
    MPI_Win_unlock: 2, Plain, BASIC;
    MPI_Win_unlock_all: 1, Plain, BASIC;
    MPI_Win_flush: 2, Plain, BASIC;
    MPI_Win_flush_all: 1, Plain, BASIC;
    MPI_Win_flush_local: 2, Plain, BASIC;
    MPI_Win_flush_local_all: 1, Plain, BASIC;
    MPI_Win_sync: 1, Plain, BASIC;

    // MPI-IO
    MPI_File_open: 5, Strings(1), BASIC;
    MPI_File_close: 1, Plain, BASIC;
    MPI_File_delete: 2, Strings(1), BASIC;
    MPI_File_set_size: 2, Plain, BASIC;
    MPI_File_preallocate: 2, Plain, BASIC;
    MPI_File_set_info: 2, Plain, BASIC;
    MPI_File_set_view: 6, Strings(1), BASIC;
    MPI_File_set_atomicity: 2, Plain, BASIC;
    MPI_File_sync: 1, Plain, BASIC;
    MPI_File_seek: 3, Plain, BASIC;
    MPI_File_seek_shared: 3, Plain, BASIC;
    MPI_File_read_at: 6, Data(2, 2), FILE;
    MPI_File_read_at_all: 6, Data(2, 2), FILE;
    MPI_File_write_at: 6, Data(2, 2), FILE;
    MPI_File_write_at_all: 6, Data(2, 2), FILE;
    MPI_File_iread_at: 6, Data(2, 2), FILE;
    MPI_File_iwrite_at: 6, Data(2, 2), FILE;
    MPI_File_read: 5, Data(1, 1), FILE;
    MPI_File_read_all: 5, Data(1, 1), FILE;
    MPI_File_write: 5, Data(1, 1), FILE;
    MPI_File_write_all: 5, Data(1, 1), FILE;
    MPI_File_iread: 5, Data(1, 1), FILE;
    MPI_File_iwrite: 5, Data(1, 1), FILE;
    MPI_File_read_shared: 5, Data(1, 1), FILE;
    MPI_File_write_shared: 5, Data(1, 1), FILE;
    MPI_File_iread_shared: 5, Data(1, 1), FILE;
    MPI_File_iwrite_shared: 5, Data(1, 1), FILE;
    MPI_File_read_ordered: 5, Data(1, 1), FILE;
    MPI_File_write_ordered: 5, Data(1, 1), FILE;
    MPI_File_read_at_all_begin: 5, Data(2, 2), FILE;
    MPI_File_read_at_all_end: 3, Plain, BUFFER;
    MPI_File_write_at_all_begin: 5, Data(2, 2), FILE;
    MPI_File_write_at_all_end: 3, Plain, BUFFER;
    MPI_File_read_all_begin: 4, Data(1, 1), FILE;
    MPI_File_read_all_end: 3, Plain, BUFFER;
    MPI_File_write_all_begin: 4, Data(1, 1), FILE;
    MPI_File_write_all_end: 3, Plain, BUFFER;
    MPI_File_read_ordered_begin: 4, Data(1, 1), FILE;
    MPI_File_read_ordered_end: 3, Plain, BUFFER;
    MPI_File_write_ordered_begin: 4, Data(1, 1), FILE;
    MPI_File_write_ordered_end: 3, Plain, BUFFER;
    MPI_File_iread_at_all: 6, Data(2, 2), FILE;
    MPI_File_iwrite_at_all: 6, Data(2, 2), FILE;
    MPI_File_iread_all: 5, Data(1, 1), FILE;
    MPI_File_iwrite_all: 5, Data(1, 1), FILE;

    // Communicator creation
    MPI_Comm_create: 3, Plain, BASIC => Create;
    MPI_Comm_create_group: 4, Plain, BASIC;
    MPI_Comm_create_from_group: 5, Strings(1), BASIC;
    MPI_Comm_dup: 2, Plain, BASIC => Duplicate(Blocking);
    MPI_Comm_dup_with_info: 3, Plain, BASIC => Duplicate(Blocking);
    MPI_Comm_idup: 3, Plain, BASIC => Duplicate(Immediate);
    MPI_Comm_idup_with_info: 4, Plain, BASIC => Duplicate(Immediate);
    MPI_Comm_split: 4, Plain, BASIC => Create;
    MPI_Comm_split_type: 5, Plain, BASIC => Create;
    MPI_Comm_free: 1, Plain, BASIC => Free;
    MPI_Intercomm_create: 6, Plain, BASIC;
    MPI_Intercomm_create_from_groups: 8, Strings(1), BASIC;
    MPI_Intercomm_merge: 3, Plain, BASIC;
    MPI_Cart_create: 6, Plain, BASIC => Create;
    MPI_Cart_sub: 3, Plain, BASIC => Create;
    MPI_Graph_create: 6, Plain, BASIC => Create;
    MPI_Dist_graph_create: 9, Plain, BASIC => Create;
    MPI_Dist_graph_create_adjacent: 10, Plain, BASIC => Create;
    MPI_Comm_spawn: 8, Strings(2), BASIC;
    MPI_Comm_spawn_multiple: 9, Strings(2), BASIC;
    MPI_Comm_accept: 5, Strings(1), BASIC;
    MPI_Comm_connect: 5, Strings(1), BASIC;
    MPI_Comm_join: 2, Plain, BASIC;
    MPI_Comm_disconnect: 1, Plain, BASIC => Free;

    // Followed, but not timed
    MPI_Send_init: 7, Plain, COUNTED => Send(Standard, Persistent);
    MPI_Bsend_init: 7, Plain, COUNTED => Send(Buffered, Persistent);
    MPI_Rsend_init: 7, Plain, COUNTED => Send(Standard, Persistent);
    MPI_Ssend_init: 7, Plain, COUNTED => Send(Synchronous, Persistent);
    MPI_Recv_init: 7, Plain, COUNTED => Receive(Persistent);
    MPI_Request_free: 1, Plain, BASIC => FreeRequest;
    MPI_Comm_set_name: 2, Strings(1), BASIC => Rename;
    MPI_Comm_create_errhandler: 2, Plain, BASIC => AddHandler;
    MPI_Abort: 2, Plain, BASIC => Abort;
}
