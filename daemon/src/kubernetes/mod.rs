//! What Kubernetes says of the node's pods: their names, their groups and their GPUs.
//!
//! The pods themselves are found by their cgroups, as other jobs are.

mod api_server;
mod group;
mod kubelet;
mod names;
mod notes;
mod pods;
mod watch;

pub(crate) use self::api_server::ApiServer;
pub use self::group::PodGroup;
pub use self::kubelet::Kubelet;
pub use self::notes::Notes;
pub(crate) use self::pods::{Pod, Pods};
pub(crate) use self::watch::PodWatch;
