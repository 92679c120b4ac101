//! The directory in which Slurm's hooks leave a note for each run of a job. Root writes it, and the daemon only
//! reads, by its capability `CAP_DAC_READ_SEARCH`.

mod directory;
mod follow;
mod note;

pub use self::directory::{list, location, make_private};
pub(crate) use self::follow::follow;
pub use self::note::{Note, Uptimes};
