//! What every method of the API starts from.

use std::sync::Arc;

use super::access::Caller;
use crate::handles::Handles;
use crate::snapshot::Snapshot;

pub type Answer<T> = Result<T, tonic::Status>;

/// One call. It answers from one snapshot, and reaches jobs only through its [`Caller`].
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub handles: &'a Handles,
    pub snapshot: &'a Arc<Snapshot>,
    pub caller: &'a Caller,
}
