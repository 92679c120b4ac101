//! The job of a process that no scheduler claims.

use super::placement::{JobKey, Placement, Resolver};
use crate::os::ProcessInfo;

/// Groups by audit session, or by process session where there is none, and so places every process.
pub(crate) struct Sessions;

impl Resolver for Sessions {
    fn resolve(&self, process: &ProcessInfo) -> Option<Placement> {
        let name = match process.login_session {
            Some(session) => format!("session:{session}"),
            None => format!("sid:{}", process.process_session),
        };
        Some(JobKey { name, uid: process.uid, instance: 0 }.into())
    }
}
