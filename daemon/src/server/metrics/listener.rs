//! The HTTP server, on a thread of its own, with a bound on all that a client can make it hold or do.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tracing::{info, warn};

use super::page::Page;
use super::{daemon, devices, jobs};
use crate::handles::Handles;
use crate::os::{cpu_time, lock};
use crate::server::messages::overview;
use crate::settings::Metrics;

const MAX_CONNECTIONS: usize = 64;
const REQUEST_BYTES: usize = 16 << 10;
/// The time that a client has to ask, and to take the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after each `accept`, which bounds what a flood costs.
const PACE: Duration = Duration::from_millis(4);
/// A page is given out for this long, or for `BACKOFF_FACTOR` times as long as it took to make.
const CACHE_TIME: Duration = Duration::from_millis(500);
const BACKOFF_FACTOR: u32 = 100;
const OTHER_ADDRESS: &str = "choose another address with --metrics-listen or metrics.listen";
const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Exporter {
    handles: Handles,
    token: Option<String>,
    has_jobs: bool,
    /// The last page, and until when it is given out.
    page: Mutex<Option<(Bytes, Instant)>>,
    dropped: AtomicU64,
}

/// Serves `/metrics` until the collector stops, if the settings name an address.
pub fn serve_metrics(settings: &Metrics, handles: Handles) -> Result<()> {
    let Some(address) = settings.listen else { return Ok(()) };
    let token = token_of(settings)?;
    let audience = if token.is_some() { "those who have the token" } else { "all who can connect" };
    let hidden = settings.why_jobs_are_hidden();
    let has_jobs = hidden.is_none();
    let exporter = Exporter { handles, token, has_jobs, page: Mutex::default(), dropped: 0.into() };
    let bound = start(address, exporter)
        .map_err(|cause| anyhow!("cannot serve metrics on {address}: {cause}; {OTHER_ADDRESS}"))?;
    let what = if has_jobs { "every job's" } else { "the node's" };
    info!("serving {what} metrics at http://{bound}/metrics to {audience}");
    hidden.inspect(|why| warn!("{why}"));
    Ok(())
}

/// Checks the token's file, if the settings name an address.
pub fn check_metrics(settings: &Metrics) -> Result<()> {
    settings.listen.map_or(Ok(()), |_| token_of(settings).map(drop))
}

fn token_of(settings: &Metrics) -> Result<Option<String>> {
    let Some(path) = &settings.token_file else { return Ok(None) };
    let failed = |cause| {
        anyhow!("cannot take the metrics token from {}: {cause}; see metrics.token_file", path.display())
    };
    let token = std::fs::read_to_string(path).map_err(failed)?.trim().to_owned();
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(failed(io::Error::other(
            "it must hold one word of ASCII, as from `openssl rand -hex 32`",
        )));
    }
    Ok(Some(token))
}

fn start(address: SocketAddr, exporter: Exporter) -> io::Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    let bound = listener.local_addr()?;
    let (tell, told) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("metrics".into()).spawn(move || {
        let serve = |runtime: tokio::runtime::Runtime| {
            runtime.block_on(async {
                let listener = TcpListener::from_std(listener)?;
                let _ = tell.send(Ok(bound));
                accept(listener, Arc::new(exporter)).await;
                Ok(())
            })
        };
        if let Err(error) = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(serve)
        {
            let _ = tell.send(Err(error));
        }
    })?;
    told.recv().map_err(io::Error::other)?
}

async fn accept(listener: TcpListener, exporter: Arc<Exporter>) {
    let router = Router::new()
        .route("/metrics", get(scrape))
        .fallback((StatusCode::NOT_FOUND, "gputally serves /metrics\n"))
        .with_state(exporter.clone());
    let mut open: Vec<(IpAddr, JoinHandle<()>)> = Vec::new();
    let mut end = std::pin::pin!(exporter.handles.stopped());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut end => return,
        };
        if let Ok((stream, peer)) = accepted {
            open.retain(|(_, task)| !task.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                open.remove(victim(&open)).1.abort();
                exporter.dropped.fetch_add(1, Relaxed);
            }
            open.push((peer.ip(), tokio::spawn(serve_connection(stream, router.clone(), exporter.clone()))));
        }
        tokio::time::sleep(PACE).await;
    }
}

/// The oldest connection of the host that has the most. Refusing the new one would let idlers lock Prometheus out.
fn victim<T>(open: &[(IpAddr, T)]) -> usize {
    let mut counts = HashMap::<IpAddr, usize>::new();
    open.iter().for_each(|(host, _)| *counts.entry(*host).or_default() += 1);
    let most = counts.values().max();
    open.iter().position(|(host, _)| counts.get(host) == most).unwrap_or(0)
}

async fn serve_connection(stream: TcpStream, router: Router, exporter: Arc<Exporter>) {
    let mut http = Builder::new(TokioExecutor::new()).http1_only();
    http.http1().keep_alive(false).half_close(true).max_buf_size(REQUEST_BYTES);
    let served = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if tokio::time::timeout(CLIENT_TIMEOUT, served).await.is_err() {
        exporter.dropped.fetch_add(1, Relaxed);
    }
}

async fn scrape(State(exporter): State<Arc<Exporter>>, headers: HeaderMap) -> Response {
    if exporter.token.as_ref().is_some_and(|token| !has_token(&headers, token)) {
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
        return (StatusCode::UNAUTHORIZED, challenge, "send the token of metrics.token_file\n")
            .into_response();
    }
    let mut last = lock(&exporter.page);
    let began = Instant::now();
    last.take_if(|(_, until)| *until <= began);
    let (page, _) = last.get_or_insert_with(|| {
        let spent = cpu_time();
        let page = render(&exporter.handles, exporter.has_jobs, exporter.dropped.load(Relaxed));
        let backoff = cpu_time().saturating_sub(spent) * BACKOFF_FACTOR;
        (page.into(), began + backoff.clamp(CACHE_TIME, CLIENT_TIMEOUT))
    });
    ([(header::CONTENT_TYPE, FORMAT)], page.clone()).into_response()
}

/// Prometheus would take an older snapshot's figures for current ones.
const MAX_SNAPSHOT_AGE: Duration = Duration::from_secs(30);

fn render(handles: &Handles, has_jobs: bool, connections_dropped: u64) -> String {
    let (snapshot, mut page) = (&handles.snapshot(), Page::default());
    let (node, listed) = overview(handles, snapshot);
    let age = snapshot.taken.elapsed().unwrap_or_default();
    daemon::write(&mut page, &node, age, connections_dropped);
    if age <= MAX_SNAPSHOT_AGE {
        devices::write(&mut page, snapshot, &node, &listed);
        if has_jobs {
            jobs::write(&mut page, snapshot);
        }
    }
    page.into_text()
}

/// The comparison takes as long wherever the first wrong byte is.
fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, given)| {
        let difference = given.bytes().zip(token.bytes()).fold(0, |sum, (one, other)| sum | (one ^ other));
        scheme.eq_ignore_ascii_case("bearer") && given.len() == token.len() && difference == 0
    })
}

#[test]
fn the_host_with_the_most_connections_loses_its_oldest() {
    let open = [1, 2, 3, 2].map(|host| (IpAddr::from([127, 0, 0, host]), ()));
    assert_eq!(victim(&open), 1);
}
