//! A deterministic simulator: the production rules of three to five nodes, with clients and faults, from one seed.
//!
//! `docs/testing.md` says what it covers. `SIMULATION_SEEDS` picks the seeds, as `N` or `FROM..TO`, and
//! `SIMULATION_TRACE` prints every event.

mod bugs;
mod checks;
mod clients;
mod faults;
mod log;
mod network;
mod node;
mod replica;
mod transactions;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::{env, panic, thread};

use crate::faults::FAULTS;
use crate::world::{Trace, World};

const SEEDS: Range<u64> = 0..300;
/// What the usual seeds must bring about, beside every kind of fault. Passing would mean little otherwise.
const COVERED: [&str; 4] =
    ["truncations", "commits in the older protocol", "commits in the newer protocol", "transactions that timed out"];

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("SIMULATION_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SIMULATION_SEEDS is N or FROM..TO");
    Some(text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to)))
}

/// Gives the run's counts, or what went wrong.
fn simulate(seed: u64, trace: Trace) -> Result<BTreeMap<String, u64>, String> {
    let run = panic::catch_unwind(|| {
        let mut world = World::new(seed, None, trace);
        world.run();
        match world.ledger.violation {
            Some((broken, detail)) => Err(format!("breaks {broken:?} at {} ms: {detail}", world.network.now_ms)),
            None => Ok(world.ledger.counts),
        }
    });
    run.unwrap_or_else(|_| Err("panics".to_owned())).map_err(|problem| {
        let replay = format!("SIMULATION_SEEDS={seed} SIMULATION_TRACE=1 cargo test --test simulation every_promise");
        format!("seed {seed} {problem}\n  replay: {replay}")
    })
}

#[test]
fn every_promise_holds_under_every_seed() {
    let trace = if env::var_os("SIMULATION_TRACE").is_some() { Trace::Print } else { Trace::Off };
    let (seeds, results) = (Mutex::new(chosen_seeds().unwrap_or(SEEDS)), Mutex::new(BTreeMap::new()));
    let next_seed = || seeds.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    let result = simulate(seed, trace);
                    results.lock().unwrap().insert(seed, result);
                }
            });
        }
    });

    let (mut totals, mut failures) = (BTreeMap::<String, u64>::new(), Vec::new());
    for result in results.into_inner().unwrap().into_values() {
        match result {
            Ok(counts) => counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_default() += count),
            Err(failure) => failures.push(failure),
        }
    }
    println!("{totals:?}");
    assert!(failures.is_empty(), "{} seeds fail:\n{}", failures.len(), failures.join("\n"));
    if chosen_seeds().is_none() {
        for what in FAULTS.map(|(fault, _)| format!("{fault:?}")).into_iter().chain(COVERED.map(String::from)) {
            assert!(totals.get(&what) >= Some(&10), "the seeds hardly cover {what}: {totals:?}");
        }
    }
}

/// Each run has a thread of its own, and so other keys for its hash maps and another thread-local generator.
#[test]
fn a_seed_replays_exactly() {
    let digest = |seed| {
        let run = thread::spawn(move || {
            let mut world = World::new(seed, None, Trace::Digest);
            world.run();
            world.digest()
        });
        run.join().unwrap()
    };
    let digests: Vec<_> = (0..8).map(digest).collect();
    assert_eq!(digests, (0..8).map(digest).collect::<Vec<_>>());
    assert!(digests.windows(2).all(|pair| pair[0] != pair[1]), "the digest tells runs apart");
}
