//! The status page: its files, which are part of the binary, and the figures that it polls.
//!
//! The files are constants, so nothing that a client chose is ever part of the markup.

mod summary;

use self::summary::Summary;
use super::Site;
use super::message::Response;

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 4] = [
    ("/", HTML, include_str!("page.html")),
    ("/status.css", CSS, include_str!("page.css")),
    ("/status.js", SCRIPT, include_str!("page.js")),
    ("/status-draw.js", SCRIPT, include_str!("draw.js")),
];

/// Nothing from another origin, no inline script, and no making of markup from strings.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

pub fn file(path: &str) -> Option<Response> {
    let (_, content_type, body) = FILES.into_iter().find(|(known, ..)| *known == path)?;
    Some(Response { headers: &[("Content-Security-Policy", POLICY)], ..Response::ok(content_type, body) })
}

pub fn figures(site: &'static Site) -> Result<Response, Response> {
    let findings = site.findings()?;
    let json = serde_json::to_string(&Summary::new(&*site.figures()?, &findings));
    Ok(Response::ok("application/json", json.expect("the summary has no map whose keys could fail")))
}
