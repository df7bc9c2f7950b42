//! `ringway verify`: reads all that a stopped node has stored, and reports what is damaged.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::doctor::words::{count, harmless, size};
use crate::log::names::METADATA_FOLDER;
use crate::log::verify::{Remark, Report, Verifier};
use crate::quorum::{self, QuorumError};

const EXIT_UNCHECKED: u8 = 2;

#[derive(clap::Args)]
pub struct VerifyArgs {
    /// An entry of log.dirs, or metadata.log.dir
    #[arg(value_name = "FOLDER", required = true)]
    folders: Vec<PathBuf>,

    /// Print a line for each folder: {"partitions", "segments", "size_bytes", "damage", "notes"}
    #[arg(long)]
    json: bool,
}

pub fn run(args: &VerifyArgs) -> ExitCode {
    let check = |folder: &PathBuf| match verify(folder).and_then(|report| print(folder, &report, args.json)) {
        Ok(is_damaged) => u8::from(is_damaged),
        Err(error) => {
            eprintln!("error: cannot verify {}: {error}", folder.display());
            EXIT_UNCHECKED
        }
    };
    ExitCode::from(args.folders.iter().map(check).max().unwrap_or_default())
}

fn verify(folder: &Path) -> Result<Report, Box<dyn std::error::Error>> {
    let mut verifier = Verifier::run(folder)?;
    let metadata = folder.join(METADATA_FOLDER);
    match quorum::verify(&metadata) {
        Ok(0) => {}
        Ok(torn_bytes) => {
            verifier.note(metadata, format!("a start will cut {torn_bytes} bytes of an unfinished write"))
        }
        Err(QuorumError::Damaged { path, position, problem }) => {
            verifier.damage(path, format!("damaged at byte {position}: {problem}"));
        }
        Err(error) => return Err(error.into()),
    }
    Ok(verifier.report)
}

/// Says whether anything is damaged.
fn print(folder: &Path, report: &Report, as_json: bool) -> Result<bool, Box<dyn std::error::Error>> {
    let lines = |kind: &str, remarks: &[Remark]| -> String {
        let line =
            |Remark { path, message }: &Remark| harmless(&format!("{kind}: {}: {message}", path.display())) + "\n";
        remarks.iter().map(line).collect()
    };
    let text = match as_json {
        true => serde_json::to_string(report)? + "\n",
        false => format!(
            "{}{}{}: {} in {} of {}, and {}\n",
            lines("note", &report.notes),
            lines("error", &report.damage),
            folder.display(),
            size(report.size_bytes as f64),
            count(report.segments, "segment"),
            count(report.partitions, "partition"),
            if report.damage.is_empty() { "no damage".into() } else { count(report.damage.len(), "error") },
        ),
    };
    super::write_out(text.as_bytes())?;
    Ok(!report.damage.is_empty())
}
