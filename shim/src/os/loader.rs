//! Finds libraries and symbols at run time. The shim links no runtime.

use core::ffi::{CStr, c_int, c_void};
use core::ptr::{self, NonNull};

use super::libc::{self, AddressInfo, ObjectInfo};
use crate::text::Text;

const LAZY: c_int = 1;
const NO_LOAD: c_int = 4;

/// The address of a function or a variable.
pub type Symbol = NonNull<c_void>;

/// A path of a loaded object. A longer one is passed over.
pub type Path = Text<1024>;

/// A reference to a loaded library, given up on drop.
pub struct Library(NonNull<c_void>);

impl Library {
    /// A library that the process has loaded already, privately or not.
    pub fn loaded(path: &CStr) -> Option<Self> {
        // SAFETY: the path is a C string, and nothing new is loaded.
        found(unsafe { libc::dlopen(path.as_ptr(), LAZY | NO_LOAD) }).map(Self)
    }

    /// The library that holds an address.
    pub fn around(address: usize) -> Option<Self> {
        // SAFETY: the loader's own string, for an object that is in use.
        Self::loaded(unsafe { libc::string(describe(address)?.path) }?)
    }

    /// A symbol of the library or of one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol> {
        lookup(self.0.as_ptr(), name)
    }

    /// Keeps the library loaded for good, so that its symbols stay valid.
    pub fn keep(self) {
        core::mem::forget(self);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle came from `dlopen`, and is closed once.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// The first definition in the process's global scope.
pub fn first(name: &CStr) -> Option<Symbol> {
    lookup(ptr::null_mut(), name)
}

/// The definition in the global scope that comes after the shim's own.
pub fn next(name: &CStr) -> Option<Symbol> {
    lookup(ptr::without_provenance_mut(usize::MAX), name)
}

/// Whether the shim itself defines the symbol.
pub fn is_ours(symbol: Symbol) -> bool {
    let base = |address| describe(address).map(|info| info.base);
    base(symbol.addr().get()) == base((is_ours as fn(_) -> _) as usize)
}

/// The paths of the loaded objects. Each is copied out, so that the caller holds no loader lock.
pub fn objects() -> impl Iterator<Item = Path> {
    type Search = (usize, Option<Path>);

    unsafe extern "C" fn visit(object: &ObjectInfo, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the context given below, and the loader's own string.
        let ((skip, path), name) = unsafe { (&mut *search.cast::<Search>(), libc::string(object.path)) };
        if *skip > 0 {
            *skip -= 1;
            return 0;
        }
        *path = Some(Path::new().and(name.unwrap_or_default().to_bytes()));
        1
    }

    (0..usize::MAX).map_while(|index| {
        let mut search: Search = (index, None);
        // SAFETY: the context outlives the call.
        unsafe { libc::dl_iterate_phdr(visit, ptr::from_mut(&mut search).cast()) };
        search.1
    })
}

fn lookup(handle: *mut c_void, name: &CStr) -> Option<Symbol> {
    // SAFETY: a handle that `dlsym` accepts, and a C string.
    found(unsafe { libc::dlsym(handle, name.as_ptr()) })
}

/// Takes away the error of a failed search, which the host would take for its own.
fn found(result: *mut c_void) -> Option<NonNull<c_void>> {
    if result.is_null() {
        libc::dlerror();
    }
    NonNull::new(result)
}

fn describe(address: usize) -> Option<AddressInfo> {
    let mut info = AddressInfo {
        path: ptr::null(),
        base: ptr::null_mut(),
        symbol_name: ptr::null(),
        symbol: ptr::null_mut(),
    };
    (libc::dladdr(address, &mut info) != 0).then_some(info)
}
