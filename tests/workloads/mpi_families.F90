! The calls of mpi_families.c, through the binding that -DMPIF, -DMODULE or -DF08 picks.
#ifdef F08
#define HANDLE(kind) type(kind)
#define STATUS type(MPI_Status) :: status
#define TAG status%MPI_TAG
#define OPTIONAL_ERROR
#else
#define HANDLE(kind) integer
#define STATUS integer :: status(MPI_STATUS_SIZE)
#define TAG status(MPI_TAG)
#define OPTIONAL_ERROR , error
#endif

program families
    use, intrinsic :: iso_c_binding
#if defined(F08)
    use mpi_f08
#elif defined(MODULE)
    use mpi
#endif
    implicit none
#ifdef MPIF
    include 'mpif.h'
#endif
    integer :: calls = 0, polls = 0, error = 0, rank, peer, root
    character(4096) :: path
    HANDLE(MPI_Request) :: request
    STATUS

#ifdef MODULE
    call MPI_Init_thread(MPI_THREAD_SINGLE, root, error)
#else
    call MPI_Init(error)
#endif
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    peer = 1 - rank
    call get_command_argument(1, path)
    call point_to_point
    call collectives
    call one_sided
    call files
    call communicators
    if (MPI_VERSION >= 4) then
        root = rank
#ifdef LARGE
        call MPI_Bcast(root, 1_MPI_COUNT_KIND, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
#else
        call MPI_Bcast(root, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
#endif
        call counted(1, root == 1)
    end if
    call MPI_Finalize(error)
    print '(a, i0, a, i0, a)', '{"calls": ', calls + polls, ', "polls": ', polls, '}'

contains

    subroutine counted(more, is_right)
        integer, intent(in) :: more
        logical, intent(in) :: is_right
        if (error /= MPI_SUCCESS .or. .not. is_right) error stop 'a call gave a wrong result'
        calls = calls + more
    end subroutine

    subroutine point_to_point
        integer :: got
        logical :: done
        call MPI_Sendrecv(rank, 1, MPI_INTEGER, peer, 5, got, 1, MPI_INTEGER, peer, 5, MPI_COMM_WORLD, status, error)
        call counted(1, got == peer .and. TAG == 5)
        call MPI_Isend(rank, 1, MPI_INTEGER, peer, 6, MPI_COMM_WORLD, request, error)
        done = .false.
        do while (.not. done)
            call MPI_Iprobe(peer, 6, MPI_COMM_WORLD, done, status OPTIONAL_ERROR)
            polls = polls + 1
        end do
        call MPI_Recv(got, 1, MPI_INTEGER, peer, 6, MPI_COMM_WORLD, status OPTIONAL_ERROR)
        call counted(2, got == peer .and. TAG == 6)
        call MPI_Wait(request, status, error)
        call counted(1, request == MPI_REQUEST_NULL)
    end subroutine

    subroutine collectives
        integer :: total, counts(2) = [1, 1], places(2) = [1, 0]
        integer, volatile :: everyone(2)
        logical :: done
        call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
        call MPI_Iallgatherv(rank, 1, MPI_INTEGER, everyone, counts, places, MPI_INTEGER, MPI_COMM_WORLD, request, error)
        done = .false.
        do while (.not. done)
            call MPI_Test(request, done, status, error)
            polls = polls + 1
        end do
        call counted(2, total == 1 .and. all(everyone == [1, 0]))
    end subroutine

    subroutine one_sided
        integer, pointer, volatile :: cell
        integer, volatile :: ten = 10, before
        type(c_ptr) :: memory
        HANDLE(MPI_Win) :: window
        call MPI_Win_allocate(64_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, memory, window, error)
        call c_f_pointer(memory, cell)
        cell = rank
        call MPI_Barrier(MPI_COMM_WORLD OPTIONAL_ERROR)
        call MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, window, error)
        call MPI_Rget_accumulate(ten, 1, MPI_INTEGER, before, 1, MPI_INTEGER, peer, 0_MPI_ADDRESS_KIND, 1, &
                                 MPI_INTEGER, MPI_SUM, window, request, error)
        call MPI_Wait(request, status, error)
        call MPI_Win_unlock(peer, window, error)
        call MPI_Barrier(MPI_COMM_WORLD, error)
        call counted(7, before == peer .and. cell == rank + 10)
        call MPI_Win_free(window, error)
        call counted(1, window == MPI_WIN_NULL)
    end subroutine

    subroutine files
        integer(MPI_OFFSET_KIND), parameter :: far = 2_MPI_OFFSET_KIND**33
        integer :: got
        logical :: exists
        HANDLE(MPI_File) :: file
        call MPI_File_open(MPI_COMM_WORLD, trim(path), MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, file, error)
        call MPI_File_write_at_all(file, far + 4 * rank, rank, 1, MPI_INTEGER, status, error)
        call MPI_Barrier(MPI_COMM_WORLD, error)
        call MPI_File_read_at(file, far + 4 * peer, got, 1, MPI_INTEGER, status, error)
        call MPI_File_close(file, error)
        inquire (file=trim(path), exist=exists)
        call counted(5, got == peer .and. exists)
    end subroutine

    subroutine communicators
        integer :: reversed
        HANDLE(MPI_Comm) :: comm
        call MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, comm, error)
        call MPI_Comm_rank(comm, reversed, error)
        call MPI_Comm_free(comm, error)
        call counted(2, reversed == peer)
    end subroutine
end program
