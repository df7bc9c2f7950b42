// Polls status.json, and draws each section of the page from it.

import {
  bar, bytes, count, duration, html, micros, name, note, percent, plot, rate, several, sparkline, table, tag, titled,
} from "./status-draw.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 10_000;
// The plots show the first of these spans that holds every sample. Older samples are dropped.
const SPANS_MS = [30_000, 60_000, 120_000, 300_000];
// The doctor calls a shard saturated from here on.
const SATURATED_SHARE = 0.7;
const SEVERITY_TONES = { critical: "bad", warning: "warn" };
const TIME_PARTS = [["queue", "warn"], ["local", "blue"], ["remote", "violet"], ["response queue", "grey"], ["send", "teal"]];

const byId = (id) => document.getElementById(id);
let samples = [];
let latest = null;
let isPaused = false;

/** Adds the plots' next point. Throughput comes from the counters, so a burst is not smoothed away. */
function record(status) {
  const elapsedMs = latest ? status.uptime_ms - latest.uptime_ms : Infinity;
  if (elapsedMs === 0) return;
  // After a restart or a pause, nothing is known of the time between.
  const follows = elapsedMs > 0 && elapsedMs < TIMEOUT_MS + POLL_MS;
  const perSecond = (...keys) => {
    if (!follows) return null;
    const grown = keys.reduce((sum, key) => sum + status.traffic[key] - latest.traffic[key], 0);
    return Math.max(0, (1000 * grown) / elapsedMs);
  };
  const produce = status.requests.find((request) => request.name === "Produce" && request.per_second > 0);
  const atMs = Date.now();
  if (!follows) samples.push({ atMs, produced: null, consumed: null, replicated: null, median: null, p99: null });
  samples.push({
    atMs,
    produced: perSecond("bytes_in"),
    consumed: perSecond("bytes_out"),
    replicated: perSecond("replication_bytes_in", "replication_bytes_out"),
    median: produce?.median_us ?? null,
    p99: produce?.p99_us ?? null,
  });
  samples = samples.filter((sample) => atMs - sample.atMs <= SPANS_MS.at(-1) && sample.atMs <= atMs);
}

function identity({ node, version, uptime_ms, cluster }) {
  const down = cluster.fenced_brokers;
  const facts = [
    `node ${node}${cluster.is_active_controller ? ", active controller" : ""}`,
    several(cluster.active_brokers.length, "broker"),
    several(cluster.topics, "topic"),
    several(cluster.partitions, "partition"),
    `up ${duration(uptime_ms)}`,
    `version ${version}`,
  ];
  return [`${facts.join(" · ")} `, down.length ? tag("bad", `fenced: ${down.join(", ")}`) : ""];
}

function findings(status) {
  const card = ({ id, severity, evidence, advice }) => {
    const tone = SEVERITY_TONES[severity] ?? "blue";
    const [change, command] = advice.split("\n");
    const remedy = html("p.advice", html("b", change), command ? html("code", command) : null);
    const heading = html("p", tag(tone, severity), html("b", id));
    return html(`article.finding.${tone}`, heading, html("p", evidence), remedy);
  };
  const healthy = () => html("article.finding.good", html("p", tag("good", "healthy"), html("b", "No findings")));
  return status.findings.length ? status.findings.map(card) : [healthy()];
}

function pipeline({ shards }) {
  const phase = (heading, key, classes = "blue") => [heading, (shard) => {
    const { share } = shard.phases.find((each) => each.phase === key);
    const cell = html("div", percent(share));
    // The root spreads out the small shares, which most are.
    cell.style.setProperty("--heat", Math.sqrt(Math.max(0, share)));
    return cell;
  }, `stage.${classes}`];
  const queue = (heading, key) => [heading, (shard) => html(shard[key] ? "div.filled" : "div", count(shard[key])), "queue"];
  const busy = ({ idle_share, idle_history }) => {
    const tone = 1 - idle_share > SATURATED_SHARE ? "bad" : "good";
    return html(`div.busy.${tone}`, html("b", percent(1 - idle_share)), sparkline(idle_history.map((idle) => 1 - idle)));
  };
  const busiest = ({ busiest: [first] }) =>
    first ? [name(`${first.topic}-${first.index}`), html("small", `${percent(first.share)} of the work`)] : "";
  const holds = (shard) => `${several(shard.connections, "connection")}, ${several(shard.partitions, "partition")}`;
  return [table(shards, [
    ["Shard", (shard, index) => [`Shard ${index}`, html("small", holds(shard))], "left"],
    ["Busy, and the last minute", busy, "left"],
    phase("Network", "network"),
    phase("Check", "check"),
    queue("Request queue", "request_queue"),
    phase("Append", "append"),
    phase("Write", "write"),
    queue("Parked produces", "produce_purgatory"),
    phase("Fetch", "fetch", "teal"),
    queue("Parked fetches", "fetch_purgatory"),
    queue("Response queue", "response_queue"),
    phase("Replicate", "replicate", "grey.aside"),
    phase("Other requests", "handle", "grey.aside"),
    phase("Event loop", "loop", "grey.aside"),
    ["Busiest partition", busiest],
  ])];
}

function overTime(id, series, format, least) {
  const heldMs = samples.at(-1).atMs - samples[0].atMs;
  const spanMs = SPANS_MS.find((span) => span >= heldMs);
  return plot({ samples, series, format, least, spanMs, width: byId(id).clientWidth });
}

function throughput() {
  const series = [["Produced", "blue", "produced"], ["Consumed", "teal", "consumed"], ["Replicated", "violet", "replicated"]];
  return overTime("throughput", series, rate, 1000);
}

function latency() {
  return overTime("latency", [["Median", "blue", "median"], ["99th percentile", "warn", "p99"]], micros, 100);
}

/** A list that the node may have cut short. */
function listing({ rows, total }, nothing, columns) {
  if (!total) return [note(nothing)];
  const rest = total > rows.length ? [note(`The first ${rows.length} of ${total.toLocaleString("en")}. The metrics have all.`)] : [];
  return [table(rows, columns), ...rest];
}

function topics(status) {
  return listing(status.topics, "No topics yet.", [
    ["Topic", (topic) => html(topic.is_internal ? "span.faint" : "span", name(topic.name)), "left"],
    ["Partitions", (topic) => topic.partitions],
    ["Replicas", (topic) => topic.replication_factor],
    ["Size", (topic) => bytes(topic.size_bytes)],
    ["Records/s", (topic) => count(topic.rates.messages_in)],
    ["In", (topic) => rate(topic.rates.bytes_in)],
    ["Out", (topic) => rate(topic.rates.bytes_out)],
  ]);
}

function requests(status) {
  const active = status.requests.filter((request) => request.per_second > 0);
  if (!active.length) return [note("No requests in the last few seconds.")];
  const split = ({ parts_us }) => {
    const whole = parts_us.reduce((sum, part) => sum + part);
    const text = TIME_PARTS.map(([label], index) => `${label} ${micros(parts_us[index])}`).join(", ");
    return titled(bar(TIME_PARTS.map(([, tone], index) => [tone, parts_us[index] / whole])), text);
  };
  const list = table(active, [
    ["Request", (request) => request.name, "left"],
    ["Per second", (request) => count(request.per_second)],
    ["Median", (request) => micros(request.median_us)],
    ["99th", (request) => micros(request.p99_us)],
    ["Split of the mean time", split, "left"],
  ]);
  return [list, html("p.legend", TIME_PARTS.map(([label, tone]) => html(`span.${tone}`, label)))];
}

function replicas({ replication, cluster, troubled_replicas }) {
  const figure = (label, value, tone) => html(`p.${value && tone ? tone : ""}`, html("b", count(value)), label);
  const counts = html("div.counts",
    figure("replicas", replication.partitions),
    figure("leaders", replication.leaders),
    figure("under-replicated", replication.under_replicated, "warn"),
    figure("under min ISR", replication.under_min_isr, "bad"),
    figure("offline in cluster", cluster.offline_partitions, "bad"),
    figure("max lag", replication.max_lag));
  const state = (replica) => {
    if (replica.leader === null) return tag("bad", "no leader");
    if (replica.in_sync < replica.in_sync_min) return tag("bad", "under min ISR");
    return tag("warn", "under-replicated");
  };
  return [counts, ...listing(troubled_replicas, "Every partition with a replica here is led and in sync.", [
    ["Partition", (replica) => name(`${replica.topic}-${replica.index}`), "left"],
    ["State", state, "left"],
    ["Leader", (replica) => replica.leader ?? "–"],
    ["In sync", (replica) => `${replica.in_sync} of ${replica.replicas}`],
    ["Out of sync", (replica) => replica.out_of_sync.join(", ")],
    ["Lag", (replica) => (replica.is_leader ? "–" : count(replica.lag))],
  ])];
}

function groups(status) {
  const most = Math.max(1, ...status.groups.rows.map((group) => group.lag));
  const unknown = (group) => (group.is_lag_partial ? titled(html("span", "≥ "), "Some leader did not answer") : "");
  const list = listing(status.groups, "No groups.", [
    ["Group", (group) => name(group.id), "left"],
    ["State", (group) => tag({ Stable: "good", Empty: "blue" }[group.state] ?? "warn", group.state), "left"],
    ["Members", (group) => group.members],
    ["Furthest behind", (group) => (group.furthest_behind ? name(group.furthest_behind) : "–")],
    ["Lag", (group) => [unknown(group), count(group.lag)]],
    ["", (group) => bar([["violet", group.lag / most]])],
  ]);
  return status.are_groups_cut ? [...list, note("There are more groups or offsets than the node gathers at once.")] : list;
}

function folders(status) {
  const tone = (folder) => (folder.free_bytes < folder.reserve_bytes ? "bad" : "blue");
  return [table(status.folders, [
    ["Folder", (folder) => [`${folder.path} `, folder.is_offline && tag("bad", "offline")], "left"],
    ["Logs", (folder) => bytes(folder.size_bytes)],
    ["Growth", (folder) => rate(folder.bytes_in_per_second)],
    ["Free", (folder) => `${bytes(folder.free_bytes)} of ${bytes(folder.total_bytes)}`],
    ["Space used", (folder) => bar([[tone(folder), 1 - folder.free_bytes / folder.total_bytes]]), "left"],
    ["Device", (folder) => folder.device?.name ?? "–"],
    ["Utilisation", (folder) => (folder.device ? percent(folder.device.utilisation) : "–")],
  ])];
}

function draw() {
  if (!latest) return;
  const selection = getSelection();
  const sections = { identity, findings, pipeline, throughput, latency, topics, requests, replicas, groups, folders };
  for (const [id, section] of Object.entries(sections)) {
    // Someone may be copying a command.
    if (selection.isCollapsed || !byId(id).contains(selection.anchorNode)) byId(id).replaceChildren(...section(latest));
  }
  document.title = `${latest.findings.length ? `(${latest.findings.length}) ` : ""}Ringway node ${latest.node}`;
}

function say(tone, text) {
  byId("state").className = tone;
  if (byId("state").textContent !== text) byId("state").textContent = text;
  document.body.classList.toggle("stale", tone === "bad");
}

/** Gives the status, or else the node's reason for having none. */
async function fetchStatus() {
  const response = await fetch("status.json", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.ok ? { status: await response.json() } : { reason: (await response.text()).trim().slice(0, 100) };
}

async function poll() {
  // A page that nobody looks at costs the node nothing.
  if (!isPaused && !document.hidden) {
    const { status, reason } = await fetchStatus().catch(() => ({}));
    if (status && !isPaused) {
      record(status);
      latest = status;
      draw();
      say("good", "Live");
    } else if (!isPaused) {
      const since = latest ? ` since ${new Date(samples.at(-1).atMs).toLocaleTimeString()}` : "";
      say("bad", reason ? `No figures${since}: ${reason}` : `No answer${since}`);
    }
  }
}

/** One answer that cannot be drawn must neither end the polling nor pass for live. */
async function keepPolling() {
  try {
    await poll();
  } catch (error) {
    say("bad", "The figures cannot be shown");
    throw error;
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
  say("warn", isPaused ? "Paused" : "Resuming");
});
addEventListener("resize", draw);
keepPolling();
