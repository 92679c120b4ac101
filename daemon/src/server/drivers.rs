//! `ReleaseDrivers` and `ReclaimDrivers`.

use std::sync::Arc;
use std::time::Duration;

use gputally_api::wire;
use gputally_proto::v1 as pb;
use tonic::Status;

use super::access::Caller;
use crate::handles::Handles;
use crate::snapshot::Snapshot;

const DEFAULT_LEASE: Duration = Duration::from_secs(10 * 60);
const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

/// How long a killed poller may take to exit. Clients wait longer.
const EXIT_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn release(
    handles: &Handles,
    caller: &Caller,
    request: pb::ReleaseDriversRequest,
) -> Result<pb::ReleaseDriversResponse, Status> {
    permit(caller)?;
    let length = request.lease_seconds.map_or(Ok(DEFAULT_LEASE), Duration::try_from_secs_f64).ok();
    let length = length.filter(|length| !length.is_zero() && *length <= MAX_LEASE);
    let length = length
        .ok_or_else(|| Status::invalid_argument("a lease must be longer than 0 s, and a day at most"))?;
    let (mut snapshots, lease) = (handles.snapshots.clone(), handles.drivers.release(length));
    tracing::info!("{caller} has released the drivers for {} s", length.as_secs_f64());

    let is_later = |snapshot: &Snapshot| snapshot.inventory.leases >= lease.number;
    let holders = |snapshot: &Snapshot| {
        let holding = snapshot.inventory.backends.iter().filter(|backend| backend.holds_driver);
        holding.map(|backend| backend.vendor.to_string()).collect::<Vec<_>>()
    };
    let is_settled = |snapshot: &Arc<Snapshot>| {
        is_later(snapshot) && (!snapshot.inventory.released || holders(snapshot).is_empty())
    };
    let _ = tokio::time::timeout(EXIT_TIMEOUT, snapshots.wait_for(is_settled)).await;
    let snapshot = snapshots.borrow();
    match &holders(&snapshot)[..] {
        _ if !is_later(&snapshot) => Err(Status::unavailable("the collector does not answer")),
        _ if !snapshot.inventory.released => {
            Err(Status::failed_precondition("the lease is over already; ask for a longer one"))
        }
        [] => Ok(pb::ReleaseDriversResponse {
            lease_end_time: Some(wire::timestamp(lease.end)),
            lease_id: lease.number,
        }),
        vendors => Err(Status::failed_precondition(format!(
            "the lease has begun, but the {} poller is stuck in the kernel and still holds the driver; \
             try again, or reboot the node",
            vendors.join(" and the ")
        ))),
    }
}

pub fn reclaim(
    handles: &Handles,
    caller: &Caller,
    request: pb::ReclaimDriversRequest,
) -> Result<pb::ReclaimDriversResponse, Status> {
    permit(caller)?;
    Ok(pb::ReclaimDriversResponse { was_released: handles.drivers.reclaim(request.lease_id) })
}

fn permit(caller: &Caller) -> Result<(), Status> {
    caller.may("release or reclaim the drivers")
}
