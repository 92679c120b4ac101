//! Finds libraries and symbols at run time. The shim links no runtime.

use core::ffi::{CStr, c_int, c_void};
use core::ptr::{self, NonNull};

use super::elf::Image;
use super::file::CURRENT_DIRECTORY;
use super::libc::{self, AddressInfo, ObjectInfo};
use super::syscall::{self, call, input, output};
use crate::text::Text;

const LAZY: c_int = 1;
const NO_LOAD: c_int = 4;
const GLOBAL: c_int = 0x100;

/// The address of a function or a variable.
pub type Symbol = NonNull<c_void>;

/// A path of a loaded object. A longer one is passed over.
pub type Path = Text<1024>;

/// A reference to a loaded library, given up on drop.
pub struct Library(NonNull<c_void>);

impl Library {
    /// A library that the process has loaded already, privately or not.
    pub fn loaded(path: &CStr) -> Option<Self> {
        // The program itself has an empty path.
        let path = if path.is_empty() { ptr::null() } else { path.as_ptr() };
        // SAFETY: the path is null or a C string, and nothing new is loaded.
        found(unsafe { libc::dlopen(path, LAZY | NO_LOAD) }).map(Self)
    }

    /// Loads a library privately. Its constructors run.
    pub fn load(path: &CStr) -> Option<Self> {
        // SAFETY: the path is a C string, and names a vendor's library.
        found(unsafe { libc::dlopen(path.as_ptr(), LAZY) }).map(Self)
    }

    /// Loads a library into the global scope.
    pub fn load_for_all(path: &CStr) -> Option<Self> {
        // SAFETY: the path is a C string, and names a vendor's library.
        found(unsafe { libc::dlopen(path.as_ptr(), LAZY | GLOBAL) }).map(Self)
    }

    /// The library that holds an address.
    pub fn around(address: usize) -> Option<Self> {
        // SAFETY: nulls are a valid `AddressInfo`, any address may be asked about, and the path is the loader's
        // own string, for an object that is in use.
        Self::loaded(unsafe {
            let mut info: AddressInfo = core::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0).then(|| libc::string(info.path))??
        })
    }

    /// A symbol of the library or of one that it needs.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol> {
        lookup(self.0.as_ptr(), name)
    }

    /// The path from which it was loaded.
    pub fn path(&self) -> Option<Path> {
        self.examine(path_of)
    }

    /// The library's place in memory.
    pub fn image(&self) -> Option<Image<'_>> {
        // SAFETY: `self` keeps the library loaded.
        self.examine(|object| unsafe { Image::new(object) })
    }

    fn examine<T>(&self, look: impl Fn(&ObjectInfo) -> T) -> Option<T> {
        // SAFETY: the handle is open, and in both C libraries it starts with the object's base address.
        let base = unsafe { self.0.cast::<usize>().read() };
        find_object(|object| (object.base == base).then(|| look(object)))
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

/// Whether `dlopen` would find a library by this name or path. Nothing new is loaded.
pub fn would_find(name: &CStr) -> bool {
    // SAFETY: the name is a C string. The loader gives no error for a file that it finds and has not loaded.
    unsafe {
        NonNull::new(libc::dlopen(name.as_ptr(), LAZY | NO_LOAD)).map(Library).is_some()
            || libc::dlerror().is_null()
    }
}

/// Whether an object's own search path has a library of this name. The shim's `dlopen` does not look there.
pub fn is_on_search_path(image: Image, name: &CStr) -> bool {
    image.search_path().any(|entry| {
        let rest = entry.strip_prefix(b"$ORIGIN").or_else(|| entry.strip_prefix(b"${ORIGIN}"));
        let directory = rest.map_or(Path::new().and(entry), |rest| origin(image).and(rest));
        would_find(directory.and("/").and(name.to_bytes()).as_c_str())
    })
}

/// The directory of an object's file.
fn origin(image: Image) -> Path {
    let own = if image.is_program() { program_path() } else { path(image).unwrap_or(Path::new()) };
    let end = own.as_ref().iter().rposition(|&byte| byte == b'/');
    Path::new().and(end.and_then(|end| own.as_ref().get(..end)).unwrap_or(b"."))
}

fn program_path() -> Path {
    let mut bytes = [0_u8; 1024];
    let place = [CURRENT_DIRECTORY, input(c"/proc/self/exe"), output(&mut bytes), size_of::<[u8; 1024]>()];
    // SAFETY: the path is a C string, and the buffer has this length.
    let length = unsafe { call(syscall::READLINKAT, place) };
    Path::new().and(length.ok().and_then(|length| bytes.get(..length)).unwrap_or_default())
}

/// The program's own image.
pub fn program() -> Option<Image<'static>> {
    // SAFETY: an object stays loaded while it is visited, and the program for good.
    find_object(|object| Some(unsafe { Image::new(object) }).filter(|image| image.is_program()))
}

/// The path from which an object was loaded.
pub fn path(image: Image) -> Option<Path> {
    find_object(|object| (object.base == image.base()).then(|| path_of(object)))
}

/// The first definition in the process's global scope.
pub fn first(name: &CStr) -> Option<Symbol> {
    lookup(ptr::null_mut(), name)
}

/// The definition in the global scope that comes after the shim's own.
pub fn next(name: &CStr) -> Option<Symbol> {
    lookup(ptr::without_provenance_mut(usize::MAX), name)
}

/// The first function of that name in any library that was loaded after the shim, privately or not.
pub fn after_shim(name: &CStr) -> Option<usize> {
    let (shim, mut is_after) = (shim()?.base(), false);
    find_image(|image| {
        let found = is_after.then(|| image.function(name));
        is_after |= image.base() == shim;
        found?
    })
}

/// Each loaded object's own function of that name, but for the shim's. Privately loaded libraries are
/// searched too, and no loader lock is held between two of them.
pub fn others_named(name: &CStr) -> impl Iterator<Item = Symbol> {
    let nth = |mut index: usize| {
        find_image(|image| {
            let address = image.function(name)?;
            index = index.wrapping_sub(1);
            (index == usize::MAX).then(|| Symbol::new(ptr::with_exposed_provenance_mut(address)))?
        })
    };
    (0..usize::MAX).map_while(nth).filter(|&symbol| !is_ours(symbol))
}

/// Whether the shim itself defines the symbol.
pub fn is_ours(symbol: Symbol) -> bool {
    shim().is_some_and(|shim| shim.contains(symbol.addr().get()))
}

/// Whether two addresses lie in the same loaded object.
pub fn in_one_object(first: usize, second: usize) -> bool {
    any(|image| image.contains(first) && image.contains(second))
}

/// Whether `accept` holds for some loaded object. It must not load.
pub fn any(accept: impl Fn(Image) -> bool) -> bool {
    find_image(|image| accept(image).then_some(())).is_some()
}

/// A number that grows with each object that is loaded, from at least the length of the list.
pub fn loads() -> u64 {
    const MORE_THAN_ANY_LIST: u64 = 1 << 32;
    find_object(|object| Some(object.loads)).unwrap_or(0).wrapping_add(MORE_THAN_ANY_LIST)
}

/// Shows `visit` the last `count` objects of the list, which are those that were loaded last.
///
/// The list is not locked meanwhile: a child that another thread forked then would inherit the lock, and
/// hang in its first `dlopen`.
///
/// # Safety
/// None of those objects is unloaded meanwhile.
pub unsafe fn each_of_latest(count: u64, mut visit: impl FnMut(Image)) {
    const BATCH: usize = 32;
    if count == 0 {
        return;
    }
    let mut length = 0_usize;
    find_object(|_| {
        length = length.wrapping_add(1);
        None::<()>
    });
    let first = length.saturating_sub(usize::try_from(count).unwrap_or(length));
    for start in (first..length).step_by(BATCH) {
        let (mut batch, mut index) = ([None; BATCH], 0_usize.wrapping_sub(start));
        find_object(|object| {
            if let Some(place) = batch.get_mut(index) {
                // SAFETY: the caller's promise.
                *place = Some(unsafe { Image::new(object) });
            }
            index = index.wrapping_add(1);
            (index == BATCH).then_some(())
        });
        batch.into_iter().flatten().for_each(&mut visit);
    }
}

/// Whether `accept` holds for some loaded object whose file name starts with `prefix`. It must not load.
pub fn any_named(prefix: &str, accept: impl Fn(Image) -> bool) -> bool {
    let found = find_object(|object| {
        // SAFETY: the loader's own string, and an object stays loaded while it is visited.
        let (path, image) = unsafe { (libc::string(object.path)?, Image::new(object)) };
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
        (name.starts_with(prefix.as_bytes()) && accept(image)).then_some(())
    });
    found.is_some()
}

/// The shim's own image.
pub fn shim() -> Option<Image<'static>> {
    let own = (shim as fn() -> _) as usize;
    // SAFETY: an object stays loaded while it is visited, and the shim for good.
    find_object(|object| Some(unsafe { Image::new(object) }).filter(|image| image.contains(own)))
}

/// Every loaded object, the program too. No loader lock is held between two of them.
pub fn libraries() -> impl Iterator<Item = Library> {
    let path = |mut index: usize| {
        find_object(|object| {
            index = index.wrapping_sub(1);
            (index == usize::MAX).then(|| path_of(object))
        })
    };
    (0..usize::MAX).map_while(path).filter_map(|path| Library::loaded(path.as_c_str()))
}

fn path_of(object: &ObjectInfo) -> Path {
    // SAFETY: the loader's own string.
    Path::new().and(unsafe { libc::bytes(object.path) })
}

/// The first answer that `examine` gives for a loaded object. It must not load.
pub fn find_image<T>(mut examine: impl FnMut(Image) -> Option<T>) -> Option<T> {
    // SAFETY: an object stays loaded while it is visited.
    find_object(|object| examine(unsafe { Image::new(object) }))
}

/// The first answer that `examine` gives. It runs under the loader's lock, so it must not load.
fn find_object<T, F: FnMut(&ObjectInfo) -> Option<T>>(examine: F) -> Option<T> {
    unsafe extern "C" fn visit<T, F: FnMut(&ObjectInfo) -> Option<T>>(
        object: &ObjectInfo,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the context given below.
        let (examine, answer) = unsafe { &mut *search.cast::<(F, Option<T>)>() };
        *answer = examine(object);
        answer.is_some().into()
    }

    let mut search = (examine, None);
    // SAFETY: the context outlives the call.
    unsafe { libc::dl_iterate_phdr(visit::<T, F>, ptr::from_mut(&mut search).cast()) };
    search.1
}

fn lookup(handle: *mut c_void, name: &CStr) -> Option<Symbol> {
    // SAFETY: a handle that `dlsym` accepts, and a C string.
    found(unsafe { libc::dlsym(handle, name.as_ptr()) })
}

/// Takes away the error of a failed search, which the host would take for its own.
fn found(result: *mut c_void) -> Option<NonNull<c_void>> {
    if result.is_null() {
        // SAFETY: it takes no argument.
        unsafe { libc::dlerror() };
    }
    NonNull::new(result)
}

/// Declares a table of a library's C functions. Its `load` gives the first name that is missing.
macro_rules! functions {
    (pub struct $table:ident { $($field:ident = $name:literal: fn($($argument:ty),*) -> $result:ty;)* }) => {
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            #[allow(clippy::missing_transmute_annotations)]
            pub fn load(library: &$crate::os::loader::Library) -> Result<Self, &'static core::ffi::CStr> {
                // SAFETY: each function has the type that is declared for it.
                Ok(Self { $($field: unsafe { core::mem::transmute(library.symbol($name).ok_or($name)?) },)* })
            }
        }
    };
}
pub(crate) use functions;
