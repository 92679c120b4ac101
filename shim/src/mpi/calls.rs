//! The calls that the shim defines. It exports only those that it times, because a program may
//! take any `MPI_*` symbol that it finds as proof that its MPI has that call.
//!
//! A row has the call's name in C and in Fortran, its number of arguments in C, its [`Kind`], and
//! the set of [forms](super::forms) in which real MPIs have it.

use super::forms::{FORMS, Form, export, forms};
use super::{Entry, Relay};

/// What a call's arguments mean to us. Positions count from 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Init,
    Finalize,
    /// It made progress only if it set the flag or the count behind this argument.
    Poll(u8),
    /// These arguments are its buffers.
    Data(u8, u8),
    /// So many of its arguments are strings, or arrays of them.
    Strings(u8),
}

impl Kind {
    /// Whether every such call is progress, and none starts or ends MPI.
    pub const fn is_only_timed(self) -> bool {
        matches!(self, Self::Plain | Self::Data(..) | Self::Strings(_))
    }

    /// The words that a Fortran caller passes after `ierror`: the length of each string.
    pub const fn lengths(self) -> usize {
        if let Self::Strings(count) = self { count as usize } else { 0 }
    }

    /// Fortran passes no `argc` and `argv`, and adds `ierror`.
    const fn words_in_fortran(self, in_c: usize) -> usize {
        in_c + 1 + self.lengths() - if matches!(self, Self::Init) { 2 } else { 0 }
    }
}

/// The tables hold no pointers, so loading the shim relocates nothing for them.
macro_rules! calls {
    ($($name:ident $fortran:ident: $words:literal, $kind:expr, $forms:ident;)*) => {
        use Kind::*;

        #[allow(non_camel_case_types)]
        enum Row { $($name,)* Count }

        pub const ROWS: usize = Row::Count as usize;
        pub static NAMES: &str = concat!($(stringify!($name), " ",)*);
        pub static KINDS: [Kind; ROWS] = [$($kind,)*];

        $(forms!($forms, (Row::$name as usize, $name $words, $fortran $kind.words_in_fortran($words)));)*
    };
}

calls! {
    // Start and end
    MPI_Init mpi_init: 2, Init, basic;
    MPI_Init_thread mpi_init_thread: 4, Init, basic;
    MPI_Finalize mpi_finalize: 0, Finalize, basic;

    // Point to point
    MPI_Send mpi_send: 6, Data(0, 0), counted;
    MPI_Bsend mpi_bsend: 6, Data(0, 0), counted;
    MPI_Rsend mpi_rsend: 6, Data(0, 0), counted;
    MPI_Ssend mpi_ssend: 6, Data(0, 0), counted;
    MPI_Recv mpi_recv: 7, Data(0, 0), counted;
    MPI_Mrecv mpi_mrecv: 5, Data(0, 0), counted;
    MPI_Sendrecv mpi_sendrecv: 12, Data(0, 5), counted;
    MPI_Sendrecv_replace mpi_sendrecv_replace: 9, Data(0, 0), counted;
    MPI_Isend mpi_isend: 7, Data(0, 0), counted;
    MPI_Ibsend mpi_ibsend: 7, Data(0, 0), counted;
    MPI_Irsend mpi_irsend: 7, Data(0, 0), counted;
    MPI_Issend mpi_issend: 7, Data(0, 0), counted;
    MPI_Irecv mpi_irecv: 7, Data(0, 0), counted;
    MPI_Imrecv mpi_imrecv: 5, Data(0, 0), counted;
    MPI_Isendrecv mpi_isendrecv: 12, Data(0, 5), recent;
    MPI_Isendrecv_replace mpi_isendrecv_replace: 9, Data(0, 0), recent;
    MPI_Start mpi_start: 1, Plain, basic;
    MPI_Startall mpi_startall: 2, Plain, basic;
    MPI_Pready mpi_pready: 2, Plain, basic;
    MPI_Pready_list mpi_pready_list: 3, Plain, basic;
    MPI_Pready_range mpi_pready_range: 3, Plain, basic;
    MPI_Buffer_detach mpi_buffer_detach: 2, Plain, detach;
    MPI_Cancel mpi_cancel: 1, Plain, basic;

    // Wait, test and probe
    MPI_Wait mpi_wait: 2, Plain, basic;
    MPI_Waitall mpi_waitall: 3, Plain, basic;
    MPI_Waitany mpi_waitany: 4, Plain, basic;
    MPI_Waitsome mpi_waitsome: 5, Plain, basic;
    MPI_Probe mpi_probe: 4, Plain, basic;
    MPI_Mprobe mpi_mprobe: 5, Plain, basic;
    MPI_Test mpi_test: 3, Poll(1), basic;
    MPI_Testall mpi_testall: 4, Poll(2), basic;
    MPI_Testany mpi_testany: 5, Poll(3), basic;
    MPI_Testsome mpi_testsome: 5, Poll(2), basic;
    MPI_Iprobe mpi_iprobe: 5, Poll(3), basic;
    MPI_Improbe mpi_improbe: 6, Poll(3), basic;
    MPI_Parrived mpi_parrived: 3, Poll(2), basic;
    MPI_Request_get_status mpi_request_get_status: 3, Poll(1), basic;

    // Blocking collectives
    MPI_Barrier mpi_barrier: 1, Plain, basic;
    MPI_Bcast mpi_bcast: 5, Data(0, 0), counted;
    MPI_Gather mpi_gather: 8, Data(0, 3), counted;
    MPI_Gatherv mpi_gatherv: 9, Data(0, 3), counted;
    MPI_Scatter mpi_scatter: 8, Data(0, 3), counted;
    MPI_Scatterv mpi_scatterv: 9, Data(0, 4), counted;
    MPI_Allgather mpi_allgather: 7, Data(0, 3), counted;
    MPI_Allgatherv mpi_allgatherv: 8, Data(0, 3), counted;
    MPI_Alltoall mpi_alltoall: 7, Data(0, 3), counted;
    MPI_Alltoallv mpi_alltoallv: 9, Data(0, 4), counted;
    MPI_Alltoallw mpi_alltoallw: 9, Data(0, 4), counted;
    MPI_Reduce mpi_reduce: 7, Data(0, 1), counted;
    MPI_Allreduce mpi_allreduce: 6, Data(0, 1), counted;
    MPI_Reduce_scatter mpi_reduce_scatter: 6, Data(0, 1), counted;
    MPI_Reduce_scatter_block mpi_reduce_scatter_block: 6, Data(0, 1), counted;
    MPI_Scan mpi_scan: 6, Data(0, 1), counted;
    MPI_Exscan mpi_exscan: 6, Data(0, 1), counted;
    MPI_Neighbor_allgather mpi_neighbor_allgather: 7, Data(0, 3), counted;
    MPI_Neighbor_allgatherv mpi_neighbor_allgatherv: 8, Data(0, 3), counted;
    MPI_Neighbor_alltoall mpi_neighbor_alltoall: 7, Data(0, 3), counted;
    MPI_Neighbor_alltoallv mpi_neighbor_alltoallv: 9, Data(0, 4), counted;
    MPI_Neighbor_alltoallw mpi_neighbor_alltoallw: 9, Data(0, 4), counted;

    // Non-blocking collectives
    MPI_Ibarrier mpi_ibarrier: 2, Plain, basic;
    MPI_Ibcast mpi_ibcast: 6, Data(0, 0), counted;
    MPI_Igather mpi_igather: 9, Data(0, 3), counted;
    MPI_Igatherv mpi_igatherv: 10, Data(0, 3), counted;
    MPI_Iscatter mpi_iscatter: 9, Data(0, 3), counted;
    MPI_Iscatterv mpi_iscatterv: 10, Data(0, 4), counted;
    MPI_Iallgather mpi_iallgather: 8, Data(0, 3), counted;
    MPI_Iallgatherv mpi_iallgatherv: 9, Data(0, 3), counted;
    MPI_Ialltoall mpi_ialltoall: 8, Data(0, 3), counted;
    MPI_Ialltoallv mpi_ialltoallv: 10, Data(0, 4), counted;
    MPI_Ialltoallw mpi_ialltoallw: 10, Data(0, 4), counted;
    MPI_Ireduce mpi_ireduce: 8, Data(0, 1), counted;
    MPI_Iallreduce mpi_iallreduce: 7, Data(0, 1), counted;
    MPI_Ireduce_scatter mpi_ireduce_scatter: 7, Data(0, 1), counted;
    MPI_Ireduce_scatter_block mpi_ireduce_scatter_block: 7, Data(0, 1), counted;
    MPI_Iscan mpi_iscan: 7, Data(0, 1), counted;
    MPI_Iexscan mpi_iexscan: 7, Data(0, 1), counted;
    MPI_Ineighbor_allgather mpi_ineighbor_allgather: 8, Data(0, 3), counted;
    MPI_Ineighbor_allgatherv mpi_ineighbor_allgatherv: 9, Data(0, 3), counted;
    MPI_Ineighbor_alltoall mpi_ineighbor_alltoall: 8, Data(0, 3), counted;
    MPI_Ineighbor_alltoallv mpi_ineighbor_alltoallv: 10, Data(0, 4), counted;
    MPI_Ineighbor_alltoallw mpi_ineighbor_alltoallw: 10, Data(0, 4), counted;

    // One-sided
    MPI_Put mpi_put: 8, Data(0, 0), counted;
    MPI_Get mpi_get: 8, Data(0, 0), counted;
    MPI_Accumulate mpi_accumulate: 9, Data(0, 0), counted;
    MPI_Get_accumulate mpi_get_accumulate: 12, Data(0, 3), counted;
    MPI_Rput mpi_rput: 9, Data(0, 0), counted;
    MPI_Rget mpi_rget: 9, Data(0, 0), counted;
    MPI_Raccumulate mpi_raccumulate: 10, Data(0, 0), counted;
    MPI_Rget_accumulate mpi_rget_accumulate: 13, Data(0, 3), counted;
    MPI_Fetch_and_op mpi_fetch_and_op: 7, Data(0, 1), buffer;
    MPI_Compare_and_swap mpi_compare_and_swap: 7, Data(0, 2), buffer;
    MPI_Win_create mpi_win_create: 6, Plain, counted;
    MPI_Win_create_dynamic mpi_win_create_dynamic: 3, Plain, basic;
    MPI_Win_allocate mpi_win_allocate: 6, Plain, allocate;
    MPI_Win_allocate_shared mpi_win_allocate_shared: 6, Plain, allocate;
    MPI_Win_attach mpi_win_attach: 3, Plain, buffer;
    MPI_Win_detach mpi_win_detach: 2, Plain, buffer;
    MPI_Win_free mpi_win_free: 1, Plain, basic;
    MPI_Win_fence mpi_win_fence: 2, Plain, basic;
    MPI_Win_start mpi_win_start: 3, Plain, basic;
    MPI_Win_complete mpi_win_complete: 1, Plain, basic;
    MPI_Win_post mpi_win_post: 3, Plain, basic;
    MPI_Win_wait mpi_win_wait: 1, Plain, basic;
    MPI_Win_test mpi_win_test: 2, Poll(1), basic;
    MPI_Win_lock mpi_win_lock: 4, Plain, basic;
    MPI_Win_lock_all mpi_win_lock_all: 2, Plain, basic;
    MPI_Win_unlock mpi_win_unlock: 2, Plain, basic;
    MPI_Win_unlock_all mpi_win_unlock_all: 1, Plain, basic;
    MPI_Win_flush mpi_win_flush: 2, Plain, basic;
    MPI_Win_flush_all mpi_win_flush_all: 1, Plain, basic;
    MPI_Win_flush_local mpi_win_flush_local: 2, Plain, basic;
    MPI_Win_flush_local_all mpi_win_flush_local_all: 1, Plain, basic;
    MPI_Win_sync mpi_win_sync: 1, Plain, basic;

    // MPI-IO
    MPI_File_open mpi_file_open: 5, Strings(1), basic;
    MPI_File_close mpi_file_close: 1, Plain, basic;
    MPI_File_delete mpi_file_delete: 2, Strings(1), basic;
    MPI_File_set_size mpi_file_set_size: 2, Plain, basic;
    MPI_File_preallocate mpi_file_preallocate: 2, Plain, basic;
    MPI_File_set_info mpi_file_set_info: 2, Plain, basic;
    MPI_File_set_view mpi_file_set_view: 6, Strings(1), basic;
    MPI_File_set_atomicity mpi_file_set_atomicity: 2, Plain, basic;
    MPI_File_sync mpi_file_sync: 1, Plain, basic;
    MPI_File_seek mpi_file_seek: 3, Plain, basic;
    MPI_File_seek_shared mpi_file_seek_shared: 3, Plain, basic;
    MPI_File_read_at mpi_file_read_at: 6, Data(2, 2), file;
    MPI_File_read_at_all mpi_file_read_at_all: 6, Data(2, 2), file;
    MPI_File_write_at mpi_file_write_at: 6, Data(2, 2), file;
    MPI_File_write_at_all mpi_file_write_at_all: 6, Data(2, 2), file;
    MPI_File_iread_at mpi_file_iread_at: 6, Data(2, 2), file;
    MPI_File_iwrite_at mpi_file_iwrite_at: 6, Data(2, 2), file;
    MPI_File_read mpi_file_read: 5, Data(1, 1), file;
    MPI_File_read_all mpi_file_read_all: 5, Data(1, 1), file;
    MPI_File_write mpi_file_write: 5, Data(1, 1), file;
    MPI_File_write_all mpi_file_write_all: 5, Data(1, 1), file;
    MPI_File_iread mpi_file_iread: 5, Data(1, 1), file;
    MPI_File_iwrite mpi_file_iwrite: 5, Data(1, 1), file;
    MPI_File_read_shared mpi_file_read_shared: 5, Data(1, 1), file;
    MPI_File_write_shared mpi_file_write_shared: 5, Data(1, 1), file;
    MPI_File_iread_shared mpi_file_iread_shared: 5, Data(1, 1), file;
    MPI_File_iwrite_shared mpi_file_iwrite_shared: 5, Data(1, 1), file;
    MPI_File_read_ordered mpi_file_read_ordered: 5, Data(1, 1), file;
    MPI_File_write_ordered mpi_file_write_ordered: 5, Data(1, 1), file;
    MPI_File_read_at_all_begin mpi_file_read_at_all_begin: 5, Data(2, 2), file;
    MPI_File_read_at_all_end mpi_file_read_at_all_end: 3, Plain, buffer;
    MPI_File_write_at_all_begin mpi_file_write_at_all_begin: 5, Data(2, 2), file;
    MPI_File_write_at_all_end mpi_file_write_at_all_end: 3, Plain, buffer;
    MPI_File_read_all_begin mpi_file_read_all_begin: 4, Data(1, 1), file;
    MPI_File_read_all_end mpi_file_read_all_end: 3, Plain, buffer;
    MPI_File_write_all_begin mpi_file_write_all_begin: 4, Data(1, 1), file;
    MPI_File_write_all_end mpi_file_write_all_end: 3, Plain, buffer;
    MPI_File_read_ordered_begin mpi_file_read_ordered_begin: 4, Data(1, 1), file;
    MPI_File_read_ordered_end mpi_file_read_ordered_end: 3, Plain, buffer;
    MPI_File_write_ordered_begin mpi_file_write_ordered_begin: 4, Data(1, 1), file;
    MPI_File_write_ordered_end mpi_file_write_ordered_end: 3, Plain, buffer;
    MPI_File_iread_at_all mpi_file_iread_at_all: 6, Data(2, 2), file;
    MPI_File_iwrite_at_all mpi_file_iwrite_at_all: 6, Data(2, 2), file;
    MPI_File_iread_all mpi_file_iread_all: 5, Data(1, 1), file;
    MPI_File_iwrite_all mpi_file_iwrite_all: 5, Data(1, 1), file;

    // Communicator creation
    MPI_Comm_create mpi_comm_create: 3, Plain, basic;
    MPI_Comm_create_group mpi_comm_create_group: 4, Plain, basic;
    MPI_Comm_create_from_group mpi_comm_create_from_group: 5, Strings(1), basic;
    MPI_Comm_dup mpi_comm_dup: 2, Plain, basic;
    MPI_Comm_dup_with_info mpi_comm_dup_with_info: 3, Plain, basic;
    MPI_Comm_idup mpi_comm_idup: 3, Plain, basic;
    MPI_Comm_idup_with_info mpi_comm_idup_with_info: 4, Plain, basic;
    MPI_Comm_split mpi_comm_split: 4, Plain, basic;
    MPI_Comm_split_type mpi_comm_split_type: 5, Plain, basic;
    MPI_Comm_free mpi_comm_free: 1, Plain, basic;
    MPI_Intercomm_create mpi_intercomm_create: 6, Plain, basic;
    MPI_Intercomm_create_from_groups mpi_intercomm_create_from_groups: 8, Strings(1), basic;
    MPI_Intercomm_merge mpi_intercomm_merge: 3, Plain, basic;
    MPI_Cart_create mpi_cart_create: 6, Plain, basic;
    MPI_Cart_sub mpi_cart_sub: 3, Plain, basic;
    MPI_Graph_create mpi_graph_create: 6, Plain, basic;
    MPI_Dist_graph_create mpi_dist_graph_create: 9, Plain, basic;
    MPI_Dist_graph_create_adjacent mpi_dist_graph_create_adjacent: 10, Plain, basic;
    MPI_Comm_spawn mpi_comm_spawn: 8, Strings(2), basic;
    MPI_Comm_spawn_multiple mpi_comm_spawn_multiple: 9, Strings(2), basic;
    MPI_Comm_accept mpi_comm_accept: 5, Strings(1), basic;
    MPI_Comm_connect mpi_comm_connect: 5, Strings(1), basic;
    MPI_Comm_join mpi_comm_join: 2, Plain, basic;
    MPI_Comm_disconnect mpi_comm_disconnect: 1, Plain, basic;
}
