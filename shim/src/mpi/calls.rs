//! The calls that the shim defines. It exports only those that it times, because a program may
//! take any `MPI_*` symbol that it finds as proof that its MPI has that call.

use core::ffi::CStr;

use super::relay;

/// What a call's arguments mean to us. Positions count from 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Init,
    Finalize,
    /// It made progress only if it set the `int` behind this argument above zero.
    Poll(u8),
    /// These arguments are its buffers.
    Data(u8, u8),
}

/// A row of the table.
#[derive(Clone, Copy)]
pub struct Call(usize);

impl Call {
    #[inline(always)]
    pub fn from_register(number: f64) -> Self {
        Self(usize::try_from(number.to_bits()).unwrap_or(0))
    }

    #[inline(always)]
    pub fn number(self) -> usize {
        self.0.min(COUNT - 1)
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        KINDS[self.number()]
    }

    #[cold]
    pub fn name(self) -> &'static CStr {
        let name = NAMES.as_bytes().split_inclusive(|&byte| byte == 0).nth(self.0);
        CStr::from_bytes_until_nul(name.unwrap_or_default()).unwrap_or_default()
    }
}

/// The tables hold no pointers, so loading the shim relocates nothing for them.
macro_rules! calls {
    ($($($name:ident)+: $relay:ident, $kind:expr;)*) => {
        #[allow(non_camel_case_types)]
        enum Number { $($($name,)+)* Count }

        pub const COUNT: usize = Number::Count as usize;
        static NAMES: &str = concat!($($(stringify!($name), "\0",)+)*);
        static KINDS: [Kind; COUNT] = {
            use Kind::*;
            [$($((Number::$name, $kind).1,)+)*]
        };

        $($(crate::os::loader::relayed!($name, Number::$name as usize, relay::$relay);)+)*
    };
}

calls! {
    // Start and end
    MPI_Init: with_2, Init;
    MPI_Init_thread: with_4, Init;
    MPI_Finalize: with_0, Finalize;

    // Point to point
    MPI_Send MPI_Send_c: with_6, Data(0, 0);
    MPI_Bsend MPI_Bsend_c: with_6, Data(0, 0);
    MPI_Rsend MPI_Rsend_c: with_6, Data(0, 0);
    MPI_Ssend MPI_Ssend_c: with_6, Data(0, 0);
    MPI_Recv MPI_Recv_c: with_7, Data(0, 0);
    MPI_Mrecv MPI_Mrecv_c: with_5, Data(0, 0);
    MPI_Sendrecv MPI_Sendrecv_c: with_12, Data(0, 5);
    MPI_Sendrecv_replace MPI_Sendrecv_replace_c: with_9, Data(0, 0);
    MPI_Isend MPI_Isend_c: with_7, Data(0, 0);
    MPI_Ibsend MPI_Ibsend_c: with_7, Data(0, 0);
    MPI_Irsend MPI_Irsend_c: with_7, Data(0, 0);
    MPI_Issend MPI_Issend_c: with_7, Data(0, 0);
    MPI_Irecv MPI_Irecv_c: with_7, Data(0, 0);
    MPI_Imrecv MPI_Imrecv_c: with_5, Data(0, 0);
    MPI_Isendrecv MPI_Isendrecv_c: with_12, Data(0, 5);
    MPI_Isendrecv_replace MPI_Isendrecv_replace_c: with_9, Data(0, 0);
    MPI_Start: with_1, Plain;
    MPI_Startall: with_2, Plain;
    MPI_Pready: with_2, Plain;
    MPI_Pready_list: with_3, Plain;
    MPI_Pready_range: with_3, Plain;
    MPI_Buffer_detach MPI_Buffer_detach_c: with_2, Plain;
    MPI_Cancel: with_1, Plain;

    // Wait, test and probe
    MPI_Wait: with_2, Plain;
    MPI_Waitall: with_3, Plain;
    MPI_Waitany: with_4, Plain;
    MPI_Waitsome: with_5, Plain;
    MPI_Probe: with_4, Plain;
    MPI_Mprobe: with_5, Plain;
    MPI_Test: with_3, Poll(1);
    MPI_Testall: with_4, Poll(2);
    MPI_Testany: with_5, Poll(3);
    MPI_Testsome: with_5, Poll(2);
    MPI_Iprobe: with_5, Poll(3);
    MPI_Improbe: with_6, Poll(3);
    MPI_Parrived: with_3, Poll(2);
    MPI_Request_get_status: with_3, Poll(1);

    // Blocking collectives
    MPI_Barrier: with_1, Plain;
    MPI_Bcast MPI_Bcast_c: with_5, Data(0, 0);
    MPI_Gather MPI_Gather_c: with_8, Data(0, 3);
    MPI_Gatherv MPI_Gatherv_c: with_9, Data(0, 3);
    MPI_Scatter MPI_Scatter_c: with_8, Data(0, 3);
    MPI_Scatterv MPI_Scatterv_c: with_9, Data(0, 4);
    MPI_Allgather MPI_Allgather_c: with_7, Data(0, 3);
    MPI_Allgatherv MPI_Allgatherv_c: with_8, Data(0, 3);
    MPI_Alltoall MPI_Alltoall_c: with_7, Data(0, 3);
    MPI_Alltoallv MPI_Alltoallv_c: with_9, Data(0, 4);
    MPI_Alltoallw MPI_Alltoallw_c: with_9, Data(0, 4);
    MPI_Reduce MPI_Reduce_c: with_7, Data(0, 1);
    MPI_Allreduce MPI_Allreduce_c: with_6, Data(0, 1);
    MPI_Reduce_scatter MPI_Reduce_scatter_c: with_6, Data(0, 1);
    MPI_Reduce_scatter_block MPI_Reduce_scatter_block_c: with_6, Data(0, 1);
    MPI_Scan MPI_Scan_c: with_6, Data(0, 1);
    MPI_Exscan MPI_Exscan_c: with_6, Data(0, 1);
    MPI_Neighbor_allgather MPI_Neighbor_allgather_c: with_7, Data(0, 3);
    MPI_Neighbor_allgatherv MPI_Neighbor_allgatherv_c: with_8, Data(0, 3);
    MPI_Neighbor_alltoall MPI_Neighbor_alltoall_c: with_7, Data(0, 3);
    MPI_Neighbor_alltoallv MPI_Neighbor_alltoallv_c: with_9, Data(0, 4);
    MPI_Neighbor_alltoallw MPI_Neighbor_alltoallw_c: with_9, Data(0, 4);

    // Non-blocking collectives
    MPI_Ibarrier: with_2, Plain;
    MPI_Ibcast MPI_Ibcast_c: with_6, Data(0, 0);
    MPI_Igather MPI_Igather_c: with_9, Data(0, 3);
    MPI_Igatherv MPI_Igatherv_c: with_10, Data(0, 3);
    MPI_Iscatter MPI_Iscatter_c: with_9, Data(0, 3);
    MPI_Iscatterv MPI_Iscatterv_c: with_10, Data(0, 4);
    MPI_Iallgather MPI_Iallgather_c: with_8, Data(0, 3);
    MPI_Iallgatherv MPI_Iallgatherv_c: with_9, Data(0, 3);
    MPI_Ialltoall MPI_Ialltoall_c: with_8, Data(0, 3);
    MPI_Ialltoallv MPI_Ialltoallv_c: with_10, Data(0, 4);
    MPI_Ialltoallw MPI_Ialltoallw_c: with_10, Data(0, 4);
    MPI_Ireduce MPI_Ireduce_c: with_8, Data(0, 1);
    MPI_Iallreduce MPI_Iallreduce_c: with_7, Data(0, 1);
    MPI_Ireduce_scatter MPI_Ireduce_scatter_c: with_7, Data(0, 1);
    MPI_Ireduce_scatter_block MPI_Ireduce_scatter_block_c: with_7, Data(0, 1);
    MPI_Iscan MPI_Iscan_c: with_7, Data(0, 1);
    MPI_Iexscan MPI_Iexscan_c: with_7, Data(0, 1);
    MPI_Ineighbor_allgather MPI_Ineighbor_allgather_c: with_8, Data(0, 3);
    MPI_Ineighbor_allgatherv MPI_Ineighbor_allgatherv_c: with_9, Data(0, 3);
    MPI_Ineighbor_alltoall MPI_Ineighbor_alltoall_c: with_8, Data(0, 3);
    MPI_Ineighbor_alltoallv MPI_Ineighbor_alltoallv_c: with_10, Data(0, 4);
    MPI_Ineighbor_alltoallw MPI_Ineighbor_alltoallw_c: with_10, Data(0, 4);

    // One-sided
    MPI_Put MPI_Put_c: with_8, Data(0, 0);
    MPI_Get MPI_Get_c: with_8, Data(0, 0);
    MPI_Accumulate MPI_Accumulate_c: with_9, Data(0, 0);
    MPI_Get_accumulate MPI_Get_accumulate_c: with_12, Data(0, 3);
    MPI_Rput MPI_Rput_c: with_9, Data(0, 0);
    MPI_Rget MPI_Rget_c: with_9, Data(0, 0);
    MPI_Raccumulate MPI_Raccumulate_c: with_10, Data(0, 0);
    MPI_Rget_accumulate MPI_Rget_accumulate_c: with_13, Data(0, 3);
    MPI_Fetch_and_op: with_7, Data(0, 1);
    MPI_Compare_and_swap: with_7, Data(0, 2);
    MPI_Win_create MPI_Win_create_c: with_6, Plain;
    MPI_Win_create_dynamic: with_3, Plain;
    MPI_Win_allocate MPI_Win_allocate_c: with_6, Plain;
    MPI_Win_allocate_shared MPI_Win_allocate_shared_c: with_6, Plain;
    MPI_Win_attach: with_3, Plain;
    MPI_Win_detach: with_2, Plain;
    MPI_Win_free: with_1, Plain;
    MPI_Win_fence: with_2, Plain;
    MPI_Win_start: with_3, Plain;
    MPI_Win_complete: with_1, Plain;
    MPI_Win_post: with_3, Plain;
    MPI_Win_wait: with_1, Plain;
    MPI_Win_test: with_2, Poll(1);
    MPI_Win_lock: with_4, Plain;
    MPI_Win_lock_all: with_2, Plain;
    MPI_Win_unlock: with_2, Plain;
    MPI_Win_unlock_all: with_1, Plain;
    MPI_Win_flush: with_2, Plain;
    MPI_Win_flush_all: with_1, Plain;
    MPI_Win_flush_local: with_2, Plain;
    MPI_Win_flush_local_all: with_1, Plain;
    MPI_Win_sync: with_1, Plain;

    // MPI-IO
    MPI_File_open: with_5, Plain;
    MPI_File_close: with_1, Plain;
    MPI_File_delete: with_2, Plain;
    MPI_File_set_size: with_2, Plain;
    MPI_File_preallocate: with_2, Plain;
    MPI_File_set_info: with_2, Plain;
    MPI_File_set_view: with_6, Plain;
    MPI_File_set_atomicity: with_2, Plain;
    MPI_File_sync: with_1, Plain;
    MPI_File_seek: with_3, Plain;
    MPI_File_seek_shared: with_3, Plain;
    MPI_File_read_at MPI_File_read_at_c: with_6, Data(2, 2);
    MPI_File_read_at_all MPI_File_read_at_all_c: with_6, Data(2, 2);
    MPI_File_write_at MPI_File_write_at_c: with_6, Data(2, 2);
    MPI_File_write_at_all MPI_File_write_at_all_c: with_6, Data(2, 2);
    MPI_File_iread_at MPI_File_iread_at_c: with_6, Data(2, 2);
    MPI_File_iwrite_at MPI_File_iwrite_at_c: with_6, Data(2, 2);
    MPI_File_read MPI_File_read_c: with_5, Data(1, 1);
    MPI_File_read_all MPI_File_read_all_c: with_5, Data(1, 1);
    MPI_File_write MPI_File_write_c: with_5, Data(1, 1);
    MPI_File_write_all MPI_File_write_all_c: with_5, Data(1, 1);
    MPI_File_iread MPI_File_iread_c: with_5, Data(1, 1);
    MPI_File_iwrite MPI_File_iwrite_c: with_5, Data(1, 1);
    MPI_File_read_shared MPI_File_read_shared_c: with_5, Data(1, 1);
    MPI_File_write_shared MPI_File_write_shared_c: with_5, Data(1, 1);
    MPI_File_iread_shared MPI_File_iread_shared_c: with_5, Data(1, 1);
    MPI_File_iwrite_shared MPI_File_iwrite_shared_c: with_5, Data(1, 1);
    MPI_File_read_ordered MPI_File_read_ordered_c: with_5, Data(1, 1);
    MPI_File_write_ordered MPI_File_write_ordered_c: with_5, Data(1, 1);
    MPI_File_read_at_all_begin MPI_File_read_at_all_begin_c: with_5, Data(2, 2);
    MPI_File_read_at_all_end: with_3, Plain;
    MPI_File_write_at_all_begin MPI_File_write_at_all_begin_c: with_5, Data(2, 2);
    MPI_File_write_at_all_end: with_3, Plain;
    MPI_File_read_all_begin MPI_File_read_all_begin_c: with_4, Data(1, 1);
    MPI_File_read_all_end: with_3, Plain;
    MPI_File_write_all_begin MPI_File_write_all_begin_c: with_4, Data(1, 1);
    MPI_File_write_all_end: with_3, Plain;
    MPI_File_read_ordered_begin MPI_File_read_ordered_begin_c: with_4, Data(1, 1);
    MPI_File_read_ordered_end: with_3, Plain;
    MPI_File_write_ordered_begin MPI_File_write_ordered_begin_c: with_4, Data(1, 1);
    MPI_File_write_ordered_end: with_3, Plain;
    MPI_File_iread_at_all MPI_File_iread_at_all_c: with_6, Data(2, 2);
    MPI_File_iwrite_at_all MPI_File_iwrite_at_all_c: with_6, Data(2, 2);
    MPI_File_iread_all MPI_File_iread_all_c: with_5, Data(1, 1);
    MPI_File_iwrite_all MPI_File_iwrite_all_c: with_5, Data(1, 1);

    // Communicator creation
    MPI_Comm_create: with_3, Plain;
    MPI_Comm_create_group: with_4, Plain;
    MPI_Comm_create_from_group: with_5, Plain;
    MPI_Comm_dup: with_2, Plain;
    MPI_Comm_dup_with_info: with_3, Plain;
    MPI_Comm_idup: with_3, Plain;
    MPI_Comm_idup_with_info: with_4, Plain;
    MPI_Comm_split: with_4, Plain;
    MPI_Comm_split_type: with_5, Plain;
    MPI_Comm_free: with_1, Plain;
    MPI_Intercomm_create: with_6, Plain;
    MPI_Intercomm_create_from_groups: with_8, Plain;
    MPI_Intercomm_merge: with_3, Plain;
    MPI_Cart_create: with_6, Plain;
    MPI_Cart_sub: with_3, Plain;
    MPI_Graph_create: with_6, Plain;
    MPI_Dist_graph_create: with_9, Plain;
    MPI_Dist_graph_create_adjacent: with_10, Plain;
    MPI_Comm_spawn: with_8, Plain;
    MPI_Comm_spawn_multiple: with_9, Plain;
    MPI_Comm_accept: with_5, Plain;
    MPI_Comm_connect: with_5, Plain;
    MPI_Comm_join: with_2, Plain;
    MPI_Comm_disconnect: with_1, Plain;
}
