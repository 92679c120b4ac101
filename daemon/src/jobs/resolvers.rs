//! The order in which a process's job is looked for.

use std::sync::Arc;

use super::cgroups::Cgroups;
use super::placement::Resolver;
use super::{run, service, session};

/// The resolvers of the node's daemon. The last places every process.
pub(crate) fn resolvers(cgroups: &Arc<Cgroups>) -> Vec<Box<dyn Resolver>> {
    let services = service::Services(Arc::clone(cgroups));
    vec![Box::new(Arc::clone(cgroups)), Box::new(run::Runs), Box::new(services), Box::new(session::Sessions)]
}
