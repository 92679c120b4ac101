//! The identity of a device.

use std::sync::Arc;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// A device's node-unique ID: its UUID, else its PCI address, else a name made from its description.
#[derive(Clone, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId(Arc<str>);

impl DeviceId {
    /// Wraps the text of an ID.
    pub fn new(id: impl Into<Arc<str>>) -> Self {
        Self(id.into())
    }

    /// The text of the ID.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}
