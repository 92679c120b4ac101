//! Holds every call, of whichever service, to its client's limits, and names its caller.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tower::ServiceExt;

use super::connections::Peer;
use crate::handles::ApiRefusals;

/// The methods whose calls last for as long as their clients like.
const ENDLESS: [&str; 2] = ["/Watch", "/ServerReflectionInfo"];

/// Part of an answer, which counts against its client's calls until it has been sent.
struct Unsent {
    bytes: Bytes,
    _place: Arc<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn pass(
    routes: Routes,
    refusals: Arc<ApiRefusals>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let is_endless = ENDLESS.iter().any(|method| request.uri().path().ends_with(method));
    let place = match request.extensions().get::<Peer>().and_then(|peer| peer.slot.clone()) {
        None => Ok(None),
        Some(slot) => match &slot.refusal {
            Some(refusal) => Err(refusal.clone()),
            None if is_endless => slot.client.add_watcher().map(Some),
            None => slot.client.add_call().await.map(Some),
        },
    };
    let place = match place {
        Ok(place) => place.map(Arc::new),
        Err(refusal) => return Ok(refusal.into_http()),
    };
    if let Some(peer) = request.extensions().get::<Peer>().cloned() {
        request.extensions_mut().insert(peer.confirmed().await);
    }
    let answer = routes.oneshot(request).await?;
    refusals.note(answer.headers());
    let Some(place) = place else { return Ok(answer) };
    let hold = move |bytes| Bytes::from_owner(Unsent { bytes, _place: Arc::clone(&place) });
    Ok(answer.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
}
