//! The process's MPI library: which ABI it has, and the few local calls that the shim makes of it.

use core::ffi::{CStr, c_int};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};

use gputally_abi::mpi::{Head, Phase};

use super::arguments::SUCCESS;
use super::rank::Rank;
use crate::os::elf::Image;
use crate::os::loader;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    OpenMpi,
    /// Also that of the MPIs that derive from MPICH.
    Mpich,
    /// The ABI of MPI 5.0.
    Standard,
}

#[derive(Clone, Copy)]
pub enum Object {
    Communicator,
    Request,
    Datatype,
}

/// A function that every implementation defines, and no Fortran binding or profiling tool.
const CORE_FUNCTION: &CStr = c"PMPI_Comm_rank";
/// The implementations that the process has ever loaded.
static IMPLEMENTATIONS: AtomicU32 = AtomicU32::new(0);

/// Whether a library's calls are those of a real MPI: it is one, or it calls one through the profiling
/// interface. A serial stand-in is neither, and its handles mean nothing.
pub fn inspect(library: Image) -> bool {
    if library.function(CORE_FUNCTION).is_some() {
        if IMPLEMENTATIONS.fetch_add(1, Relaxed) > 0 {
            Rank::running().inspect(|rank| rank.give_up(Phase::SeveralMpis));
        }
        return true;
    }
    let is_inner =
        |name: &CStr| [b"PMPI_", b"pmpi_", b"ompi_"].iter().any(|start| name.to_bytes().starts_with(*start));
    library.references().any(|(name, _)| is_inner(name) && library.function(name).is_none())
}

fn address(name: &CStr) -> Option<usize> {
    loader::find_image(|image| image.function(CORE_FUNCTION).and_then(|_| image.function(name)))
}

/// An attribute's callbacks, for when its communicator is duplicated and when it is freed.
type OnCopy = extern "C" fn(u64, c_int, usize, usize, usize, &mut c_int) -> c_int;
type OnDelete = extern "C" fn(u64, c_int, usize, usize) -> c_int;

/// Declares the functions that all three ABIs have. A handle travels as a word in each.
macro_rules! queries {
    ($($word:ident = $symbol:literal: fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        $(
            static $word: AtomicUsize = AtomicUsize::new(0);

            /// Says whether the call succeeded.
            ///
            /// # Safety
            /// [`Abi::find`] has succeeded, and the arguments are valid for the MPI's function.
            pub unsafe fn $name($($argument: $type),*) -> bool {
                type Function = unsafe extern "C" fn($($type),*) -> c_int;
                // SAFETY: the caller's promise, and that is the function's type.
                unsafe { core::mem::transmute::<usize, Function>($word.load(Relaxed))($($argument),*) == SUCCESS }
            }
        )*

        fn load_queries() -> Option<()> {
            $($word.store(address($symbol)?, Relaxed);)*
            Some(())
        }
    };
}

queries! {
    INITIALIZED = c"PMPI_Initialized": fn initialized(flag: &mut c_int);
    QUERY_THREAD = c"PMPI_Query_thread": fn query_thread(level: &mut c_int);
    RANK = c"PMPI_Comm_rank": fn rank(communicator: u64, rank: &mut c_int);
    SIZE = c"PMPI_Comm_size": fn size(communicator: u64, size: &mut c_int);
    NAME = c"PMPI_Comm_get_name": fn name(communicator: u64, name: &mut [u8; 512], length: &mut c_int);
    GROUP = c"PMPI_Comm_group": fn group(communicator: u64, group: &mut u64);
    TRANSLATE = c"PMPI_Group_translate_ranks": fn translate(from: u64, count: c_int, ranks: *const c_int, to: u64, translated: *mut c_int);
    NEW_KEY = c"PMPI_Comm_create_keyval": fn new_key(copy: OnCopy, delete: OnDelete, key: &mut c_int, state: usize);
    SET_ATTRIBUTE = c"PMPI_Comm_set_attr": fn set_attribute(communicator: u64, key: c_int, value: usize);
    TYPE_SIZE = c"PMPI_Type_size": fn type_size(datatype: u64, size: &mut c_int);
    FREE_GROUP = c"PMPI_Group_free": fn free_group(group: &mut u64);
}

/// For each [`Object`], the function that turns its Fortran handle into C's, or 0.
static FROM_FORTRAN: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

/// The MPI's Fortran binding makes the same call next, so an invalid handle fares as it would have.
#[inline(always)]
pub fn from_fortran(object: Object, handle: c_int) -> u64 {
    type Convert = Option<extern "C" fn(c_int) -> u64>;
    // SAFETY: null, or a function of that type.
    let convert =
        unsafe { core::mem::transmute::<usize, Convert>(FROM_FORTRAN[object as usize].load(Relaxed)) };
    convert.map_or(0, |convert| convert(handle))
}

/// The first and the last address of the MPI library, and of the program, which may hold copies of its variables.
static VARIABLES: [[AtomicUsize; 2]; 2] = [const { [const { AtomicUsize::new(0) }; 2] }; 2];

/// Whether an address may be that of one of the MPI's variables. The loader is not asked, since it takes a lock.
pub fn is_variable(address: usize) -> bool {
    VARIABLES.iter().any(|[start, end]| (start.load(Relaxed)..end.load(Relaxed)).contains(&address))
}

fn locate_variables() {
    let library = loader::find_image(|image| image.function(CORE_FUNCTION).map(|_| image.extent()));
    for ([start, end], extent) in VARIABLES.iter().zip([library, loader::program().map(Image::extent)]) {
        let extent = extent.unwrap_or_default();
        start.store(extent.start, Relaxed);
        end.store(extent.end, Relaxed);
    }
}

/// The handles of the predefined communicators.
pub struct Predefined {
    pub world: u64,
    pub own: u64,
    pub null: u64,
}

impl Abi {
    /// Tells the ABI by the names that the library defines. Only MPI 5.0's own query is called.
    pub fn find() -> Result<Self, Phase> {
        if IMPLEMENTATIONS.load(Relaxed) > 1 {
            return Err(Phase::SeveralMpis);
        }
        let is_standard = |query: usize| {
            type Query = extern "C" fn(&mut c_int, &mut c_int) -> c_int;
            let mut major = 0;
            // SAFETY: the function has that type in every ABI, and may be called at any time.
            unsafe {
                core::mem::transmute::<usize, Query>(query)(&mut major, &mut 0) == SUCCESS && major == 1
            }
        };
        // The first and the last name are what `mpi.h` makes of `MPI_COMM_DUP_FN`, and so part of their ABIs.
        let (abi, conversions) = if address(c"MPIR_Dup_fn").is_some() {
            (Self::Mpich, None)
        } else if address(c"PMPI_Abi_get_version").is_some_and(is_standard) {
            (Self::Standard, Some([c"PMPI_Comm_fromint", c"PMPI_Request_fromint", c"PMPI_Type_fromint"]))
        } else if address(c"OMPI_C_MPI_COMM_DUP_FN").is_some() {
            (Self::OpenMpi, Some([c"PMPI_Comm_f2c", c"PMPI_Request_f2c", c"PMPI_Type_f2c"]))
        } else {
            return Err(Phase::UnknownAbi);
        };
        for (word, name) in FROM_FORTRAN.iter().zip(conversions.into_iter().flatten()) {
            word.store(address(name).ok_or(Phase::UnknownAbi)?, Relaxed);
        }
        locate_variables();
        load_queries().map(|()| abi).ok_or(Phase::UnknownAbi)
    }

    /// Writes the ABI's constants, once MPI is initialised.
    pub fn describe(self, head: &Head) -> Predefined {
        // Open MPI's handles are addresses, but their Fortran numbers are fixed.
        let (communicator, request) = (
            |number| from_fortran(Object::Communicator, number),
            |number| from_fortran(Object::Request, number),
        );
        let (mask, [world, own, null], null_request, complete, constants) = match self {
            Self::OpenMpi => {
                (u64::MAX, [0, 1, 2].map(communicator), request(0), [u64::MAX, request(1)], [-2, -1, -1])
            }
            // MPICH's built-in requests are all complete.
            Self::Mpich => (
                u32::MAX.into(),
                [0x4400_0000, 0x4400_0001, 0x0400_0000],
                0x2c00_0000,
                [0xfc00_0000, 0x6c00_0000],
                [-1, -2, -1],
            ),
            Self::Standard => (u64::MAX, [0x101, 0x102, 0x100], 0x180, [0, 1], [-3, -1, -2]),
        };
        head.handle_mask.set(mask);
        head.world.set(world);
        head.null_request.set(null_request);
        head.complete_request.iter().zip(complete).for_each(|(word, value)| word.set(value));
        head.constants
            .iter()
            .zip(constants)
            .for_each(|(word, value)| word.set(c_int::cast_unsigned(value).into()));
        Predefined { world, own, null }
    }
}
