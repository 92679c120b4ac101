//! Holds every call, of whichever service, to its client's limits, and names its caller.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http_body_util::BodyExt;
use tokio::sync::OwnedSemaphorePermit;
use tonic::body::Body;
use tonic::codegen::Bytes;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::connections::Peer;
use super::limits::ConnectionSlot;
use crate::handles::ApiRefusals;

/// The methods whose calls last for as long as their clients like.
const ENDLESS: [&str; 2] = ["/Watch", "/ServerReflectionInfo"];

/// Part of an answer, which counts against its client's calls until it has been sent.
#[derive(derive_more::AsRef)]
struct Unsent {
    #[as_ref([u8])]
    bytes: Bytes,
    _place: Arc<OwnedSemaphorePermit>,
}

pub async fn pass(
    routes: Routes,
    refusals: Arc<ApiRefusals>,
    mut request: Request<Body>,
) -> Result<Response<Body>, Infallible> {
    let is_endless = ENDLESS.iter().any(|method| request.uri().path().ends_with(method));
    let peer = request.extensions().get::<Peer>().cloned();
    let place = match peer.as_ref().and_then(|peer| peer.slot.as_deref()) {
        None => Ok(None),
        Some(ConnectionSlot { refusal: Some(refusal), .. }) => Err(refusal.clone()),
        Some(slot) if is_endless => slot.client.add_watcher().map(Some),
        Some(slot) => slot.client.add_call().await.map(Some),
    };
    let place = match place {
        Ok(place) => place.map(Arc::new),
        Err(refusal) => return Ok(refusal.into_http()),
    };
    if let Some(peer) = &peer {
        request.extensions_mut().insert(peer.clone().confirmed().await);
    }
    let answer = routes.oneshot(request).await?;
    // Tonic refuses a request for its size by itself, so only the answer shows that.
    let is_too_large =
        |it: Status| it.code() == Code::OutOfRange && it.message().contains("length too large");
    if Status::from_header_map(answer.headers()).is_some_and(is_too_large) {
        refusals.requests.fetch_add(1, Relaxed);
    }
    let Some(place) = place else { return Ok(answer) };
    let hold = move |bytes| Bytes::from_owner(Unsent { bytes, _place: Arc::clone(&place) });
    Ok(answer.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&hold)))))
}
