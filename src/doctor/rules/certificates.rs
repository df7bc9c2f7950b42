//! `certificate-expiring`.

use crate::doctor::chart::{Chart, Expiry};
use crate::doctor::finding::{Advice, Finding, Id, Severity};
use crate::doctor::words::{shell_word, time};

const DAY_MS: i64 = 86_400_000;
/// Less than the 30 days before the end at which automatic renewals usually run, so that they never show.
const WARNING_MS: i64 = 21 * DAY_MS;
const CRITICAL_MS: i64 = 3 * DAY_MS;

pub fn expiring(chart: &Chart) -> impl Iterator<Item = Finding> {
    let finding = |Expiry { listener, subject, left_ms, setting, path }: &Expiry| {
        let span = time(left_ms.unsigned_abs() as f64);
        let when = if *left_ms < 0 { format!("expired {span} ago") } else { format!("expires in {span}") };
        let evidence = format!("The certificate {subject}, in {setting} of listener {listener}, {when}.");
        let advice = match path {
            Some(path) => Advice::new(
                "Put a store with the renewed certificate in the file's place. The node reads it without a restart.",
                format!("mv RENEWED_STORE {}", shell_word(path)),
            ),
            None => Advice::restart("Set the renewed certificate, and its key if that is new.", setting, "RENEWED_PEM"),
        };
        let severity = if *left_ms < CRITICAL_MS { Severity::Critical } else { Severity::Warning };
        Finding::new(Id::CertificateExpiring, severity, Some(chart.figures.node), &evidence, advice)
    };
    chart.setup.expiries.iter().filter(|expiry| expiry.left_ms < WARNING_MS).map(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_worse_the_nearer_its_end() {
        let found = |days: i64| {
            let mut chart = Chart::default();
            chart.setup.expiries.push(Expiry { left_ms: days * DAY_MS, ..Expiry::default() });
            expiring(&chart).next()
        };
        assert_eq!(found(21), None);
        assert_eq!([20, 2].map(|days| found(days).unwrap().severity), [Severity::Warning, Severity::Critical]);
        assert!(found(-5).unwrap().evidence.ends_with("expired 5 days ago."));
    }
}
