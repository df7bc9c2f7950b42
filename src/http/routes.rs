//! What each path answers.

use super::message::{Response, Status};
use super::{Site, process, status};
use crate::metrics::exposition::{self, Subject};

/// Runs on the connection's own thread, and may block. An error is a response too.
pub fn answer(path: &str, site: &'static Site) -> Result<Response, Response> {
    match path {
        "/metrics" => metrics(site),
        "/health" => site.check_health().map(|()| Response::line(Status::Ok, "healthy")),
        "/ready" => site.check_ready().map(|()| Response::line(Status::Ok, "ready")),
        "/status.json" => status::figures(site),
        _ => status::file(path)
            .ok_or_else(|| Response::line(Status::NotFound, "there are /, /metrics, /health and /ready")),
    }
}

fn metrics(site: &'static Site) -> Result<Response, Response> {
    let render = |subject: Subject<'_>| {
        exposition::render(subject, site.broker_state(), &process::figures(site.started_wall_ms))
    };
    let text = if site.has_shards() {
        render(Subject::Broker(&*site.figures()?))
    } else {
        render(site.cluster().as_ref().map_or(Subject::Starting, Subject::Controller))
    };
    Ok(Response::ok(exposition::CONTENT_TYPE, text))
}
