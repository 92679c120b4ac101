//! The job of a process in a systemd service.

use std::sync::Arc;

use super::{Cgroups, Identity, JobKey, Placement, Resolver};

/// A service of the system is a job for each user in it: one such as `cron` runs many users' programs.
pub(crate) struct Services(pub Arc<Cgroups>);

impl Resolver for Services {
    fn resolve(&self, process: &Identity) -> Option<Placement> {
        // Without logind, those who log in stay in sshd's cgroup.
        if process.login_session.is_some() {
            return None;
        }
        let text = process.cgroups.as_ref().or(process.claimed_cgroups.as_ref())?;
        let unit = self.0.memberships(text).find_map(|(hierarchy, path)| {
            let depth = path.iter().position(|folder| folder.ends_with(".service"))?;
            let unit = path[depth];
            let counts = unit.bytes().all(|byte| byte.is_ascii_graphic())
                && !unit.starts_with("user@")
                && !self.0.is_in_foreign_container(&path[..depth])
                && !self.0.is_own(&path[..=depth])
                && hierarchy.keeper(&path[..depth]) == Some(0);
            counts.then_some(unit)
        })?;
        Some(JobKey { name: format!("systemd:{unit}"), uid: process.uid, instance: 0 }.into())
    }
}

/// A unit's name with systemd's `\xNN` read back.
pub(super) fn unescaped(name: &str) -> String {
    let mut pieces = name.split("\\x");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece
            .split_at_checked(2)
            .and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest)))
        {
            Some((byte, rest)) => text += &format!("{}{rest}", char::from(byte)),
            None => text += &format!("\\x{piece}"),
        }
    }
    text
}
