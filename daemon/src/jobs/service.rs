//! The job of a process in a systemd service.

use std::sync::Arc;

use super::cgroups::Cgroups;
use super::placement::{JobKey, Placement, Resolver};
use crate::os::ProcessInfo;

/// A service of the system is a job for each user in it: one such as `cron` runs many users' programs.
pub(crate) struct Services(pub Arc<Cgroups>);

impl Resolver for Services {
    fn resolve(&self, process: &ProcessInfo) -> Option<Placement> {
        // Without logind, those who log in stay in sshd's cgroup.
        if process.login_session.is_some() {
            return None;
        }
        let text = process.cgroups.as_ref().or(process.claimed_cgroups.as_ref())?;
        let unit = self.0.memberships(text).find_map(|(hierarchy, path)| {
            let depth = path.iter().position(|directory| directory.ends_with(".service"))?;
            let unit = path[depth];
            let counts = unit.bytes().all(|byte| byte.is_ascii_graphic())
                && !unit.starts_with("user@")
                && !self.0.is_in_foreign_container(&path[..depth])
                && !self.0.is_own(&path[..=depth])
                && hierarchy.dir_owner(&path[..depth]) == Some(0);
            counts.then_some(unit)
        })?;
        Some(JobKey { name: format!("systemd:{unit}"), uid: process.uid, instance: 0 }.into())
    }
}
