//! Holds the source to the order of modules in `docs/architecture.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Each module's row in the table.
fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let table = page.split_once("## Modules").unwrap().1.lines().skip_while(|line| !line.starts_with("| `"));
    let cells = table.map_while(|line| line.split('|').nth(1));
    let names =
        |(row, cell): (usize, &str)| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(|it| (it.into(), row)));
    cells.enumerate().flat_map(names).collect()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// Each file of the library with its module and its code, less its tests and comments.
fn sources() -> Vec<(PathBuf, String, String)> {
    let root = Path::new(ROOT).join("src");
    let source = |path: PathBuf| {
        let relative = path.strip_prefix(&root).unwrap().to_owned();
        let module = relative.iter().next()?.to_str()?.trim_end_matches(".rs").to_owned();
        let is_test = relative.with_extension("").iter().any(|part| part.to_string_lossy().ends_with("tests"));
        if path.extension()? != "rs" || is_test || ["lib", "main"].contains(&module.as_str()) {
            return None;
        }
        let text = fs::read_to_string(&path).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next()?.lines();
        Some((relative, module, lines.filter(|line| !line.trim_start().starts_with("//")).collect()))
    };
    files_under(&root).into_iter().filter_map(source).collect()
}

#[test]
fn the_table_lists_every_module_and_no_other() {
    let modules: BTreeSet<_> = sources().into_iter().map(|(_, module, _)| module).collect();
    assert_eq!(modules, rows().into_keys().collect());
}

#[test]
fn a_module_imports_only_from_its_own_row_and_those_above() {
    let (rows, imports) = (rows(), Regex::new(r"\bcrate::(?:(\w+)|\{([^}]*)\})").unwrap());
    let mut upward = BTreeSet::new();
    for (path, module, code) in sources() {
        for found in imports.captures_iter(&code) {
            let names = found.get(1).or(found.get(2)).unwrap().as_str().split(',');
            let imported = names.filter_map(|name| rows.get_key_value(name.trim().split("::").next()?));
            let lower = imported.filter(|(_, row)| **row > rows[&module]);
            upward.extend(lower.map(|(name, _)| format!("{} imports {name}", path.display())));
        }
    }
    assert_eq!(upward, BTreeSet::new());
}

#[test]
fn only_the_runtime_uses_glommio_or_unsafe_code() {
    let marks = Regex::new(r"\bglommio::|\bunsafe (\{|impl|fn)").unwrap();
    let users = sources().into_iter().filter(|(_, module, code)| module != "runtime" && marks.is_match(code));
    assert_eq!(Vec::from_iter(users.map(|(path, ..)| path)), Vec::<PathBuf>::new());
}
