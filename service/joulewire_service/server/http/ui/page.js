// Signs in, polls the server, and keeps the page up to date. charts.js says what things look like.

import * as view from "./charts.js";

const POLL_MS = 5_000;
const USAGE_POLL_MS = 20_000;
const TIMEOUT_MS = 15_000;
const STEADY_MS = 4_000; // how long the jobs keep their places after the pointer has moved over them
const GROUPINGS = ["user", "program", "day"];
const TOKEN_KEY = `joulewire ${location.pathname}`; // a proxy may put several servers on one origin

const $ = (id) => document.getElementById(id);
let token = withStorage((storage) => storage.getItem(TOKEN_KEY));
let live = null; // the last status, info and listed jobs
let usage = null; // the last rows of each grouping, with their period
let isConnected = false;
let clockOffsetMs = 0; // the server's clock less the browser's
let pointerMovedAt = -Infinity;
let polling = new AbortController();
let timer;

const now = () => Date.now() + clockOffsetMs;

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // the browser forbids storage, so a reload asks again
  }
}

// Gives `parent` these children by changing only what differs, so that focus, a click that is
// under way, and a screen reader's place all outlast a refresh.
function show(parent, ...children) {
  const identify = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [identify(node, index), node]));
  const wanted = view.present(children).map((child, index) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const kept = old.get(identify(fresh, index));
    old.delete(identify(fresh, index));
    return kept ? update(kept, fresh) : fresh;
  });
  old.forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    while (parent.childNodes[index] !== node) {
      const inTheWay = parent.childNodes[index] ?? null;
      if (node.contains(document.activeElement)) parent.append(inTheWay); // moving it would blur it
      else parent.insertBefore(node, inTheWay);
    }
  });
}

function update(kept, fresh) {
  if (kept.isEqualNode(fresh)) return kept;
  if (kept instanceof Text) return Object.assign(kept, { data: fresh.data });
  for (const name of kept.getAttributeNames()) if (!fresh.hasAttribute(name)) kept.removeAttribute(name);
  for (const { name, value } of fresh.attributes) kept.setAttribute(name, value);
  show(kept, [...fresh.childNodes]);
  return kept;
}

// Requests

// A failure has `code` if it is the server's own answer, and none if the server was not reached.
async function request(path, { method = "GET", accept = "application/json", signal } = {}) {
  const headers = { accept };
  // A header holds bytes, and the server compares them with its token in UTF-8.
  if (token) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  const signals = view.present([signal, AbortSignal.timeout(TIMEOUT_MS)]);
  const response = await fetch(path, { method, headers, cache: "no-store", signal: AbortSignal.any(signals) });
  if (!response.ok) {
    const { code, detail } = await response.json().catch(() => ({})); // a proxy's error is not JSON
    throw Object.assign(new Error(detail), { code, status: response.status });
  }
  if (response.headers.has("date")) clockOffsetMs = Date.parse(response.headers.get("date")) + 500 - Date.now();
  return response;
}

const getJson = async (path, signal) => (await request(path, { signal })).json();
const reasonOf = (error) => (error.code ? error.message : "the server is not answering");

function period() {
  const days = Number($("period").querySelector(":checked").value);
  return { since: days ? view.dayOf(now() - (days - 1) * view.DAY_MS) : null, today: view.dayOf(now()) };
}

const usagePath = (by, since) => `v1/usage?${new URLSearchParams(since ? { by, since } : { by })}`;

function stopPolling() {
  clearTimeout(timer);
  polling.abort();
}

// Starts afresh, so that a late reply to an earlier request is never shown.
async function poll() {
  stopPolling();
  if (document.hidden) return;
  const { signal } = (polling = new AbortController());
  try {
    const status = await getJson("ui/status", signal);
    const [info, { jobs }] = await Promise.all([getJson("v1/info", signal), getJson("v1/jobs", signal)]);
    live = { status, info, jobs: jobsToList(jobs) };
    isConnected = true;
    show($("problem"));
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return signOut(token && "The server does not know this token. It is mistyped, or its user was removed: ask the administrator for a new one.");
    isConnected = false;
    if (usage?.since !== period().since) usage = null; // it would pass for the chosen period's
    const advice = error.code
      ? `The server answered with an error: ${error.message}.`
      : "The server is not answering. Check that it is running, and that you can reach it.";
    show($("problem"), `${advice} This page keeps trying${live ? "; until then its figures are out of date" : ""}.`);
  }
  draw();
  if (isConnected && !(usage && performance.now() < usage.staleAt)) await loadUsage(signal);
  if (!signal.aborted) timer = setTimeout(poll, POLL_MS);
}

async function loadUsage(signal) {
  const { since, today } = period();
  try {
    const replies = await Promise.all(GROUPINGS.map((by) => getJson(usagePath(by, since), signal)));
    const [user, program, day] = replies.map((reply) => reply.rows);
    usage = { user, program, day: view.withoutIdle(day), since, today, staleAt: performance.now() + USAGE_POLL_MS };
    show($("usage-problem"));
  } catch (error) {
    if (signal.aborted) return;
    usage = null;
    show($("usage-problem"), `The accounts could not be read: ${reasonOf(error)}. This page keeps trying.`);
  }
  draw();
}

// Running jobs come first. But no row moves under a pointer that may be about to cancel it, and
// the row that has the focus stays after its job has ended.
function jobsToList(jobs) {
  const byId = new Map(jobs.map((job) => [job.id, job]));
  const latest = (job) => byId.get(job.id) ?? (view.isActive(job) ? { ...job, status: "ended" } : job);
  const listed = (live?.jobs ?? []).map(latest);
  const active = ["running", "queued"].flatMap((status) => jobs.filter((job) => job.status === status));
  if (performance.now() - pointerMovedAt < STEADY_MS || $("job-list").matches(":active")) {
    return [...new Set([...listed, ...active])];
  }
  const focused = listed.findIndex((job) => job.id === document.activeElement.dataset.cancel);
  return focused < 0 || view.isActive(listed[focused]) ? active : active.toSpliced(focused, 0, listed[focused]);
}

// Drawing

function draw() {
  const wasSigningIn = live && !$("sign-in").hidden;
  for (const part of document.querySelectorAll(".private")) part.hidden = !live;
  $("dashboard").classList.toggle("stale", !isConnected);
  if (!live) return;
  if (wasSigningIn) {
    $("sign-in").hidden = true;
    $("token").value = "";
    $("power-title").focus();
  }
  const { status, info, jobs } = live;
  const number = (wanted) => jobs.filter((job) => job.status === wanted).length;
  const others = info.load.queue_length - number("queued");
  $("sign-out").hidden = !token;
  show($("user"), status.user);
  show($("power-figures"), view.powerFigures(status.power, isConnected));
  show($("power-chart"), view.powerChart(status, $("power-chart").clientWidth));
  show($("job-counts"), `${number("running")} running, ${number("queued")} waiting`, !status.admin && others > 0 && `, and ${others} of others`);
  show($("job-list"), view.jobList(jobs, now()));
  show($("device-list"), view.deviceList(info));
  drawUsage(status.admin);
}

function drawUsage(isAdmin) {
  $("summary").hidden = !usage;
  $("groupings").hidden = $("legend").hidden = !usage?.user.length;
  if (!usage) return;
  const nothing = () => view.empty(`${isAdmin ? "No one has" : "You have not"} run a job in this period.`, "Run one, or choose a longer period.");
  show($("summary"), usage.user.length ? view.totals(usage.user) : nothing());
  show($("by-user"), view.bars(usage.user));
  show($("by-program"), view.bars(usage.program, view.programName));
  show($("by-day"), view.bars(usage.day.toReversed()));
  show($("day-chart"), usage.day.length ? view.dayChart(usage.day, usage.since, usage.today, $("day-chart").clientWidth) : nothing());
}

// Actions

function signOut(problem) {
  stopPolling();
  token = live = usage = null;
  withStorage((storage) => storage.removeItem(TOKEN_KEY));
  for (const id of ["problem", "usage-problem", "job-message", "job-list", "summary", "by-user", "by-program", "by-day", "day-chart"]) show($(id));
  draw();
  $("sign-in").hidden = false;
  $("token").setAttribute("aria-invalid", Boolean(problem));
  show($("token-problem"), problem);
  $("token").focus();
  $("token").select();
}

async function cancel(job) {
  const name = `${view.programName(job.program)} of ${job.user}`;
  try {
    await request(`v1/jobs/${encodeURIComponent(job.id)}`, { method: "DELETE" });
    job.status = "cancelled";
    show($("job-message"), `Cancelled ${name}.`);
  } catch (error) {
    const hadEnded = error.code === "job_not_found";
    show($("job-message"), hadEnded ? `${name} had already ended.` : `Could not cancel ${name}: ${reasonOf(error)}.`);
  }
  poll();
}

// A plain link could not send the token.
async function download(by) {
  const { since, today } = period();
  try {
    const href = URL.createObjectURL(await (await request(usagePath(by, since), { accept: "text/csv" })).blob());
    view.element("a", { href, download: `joulewire-by-${by}-${since ?? "start"}-to-${today}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    show($("usage-problem"), `The CSV could not be downloaded: ${reasonOf(error)}.`);
  }
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token = $("token").value.replace(/\p{Cc}/gu, "").trim(); // no header may hold a control character
  withStorage((storage) => storage.setItem(TOKEN_KEY, token));
  show($("token-problem"));
  poll();
});
$("sign-out").addEventListener("click", () => signOut());
$("period").addEventListener("change", () => {
  if (usage) usage.staleAt = 0;
  poll();
});
$("dashboard").addEventListener("click", ({ target: { dataset } }) => {
  const job = live.jobs.find((each) => each.id === dataset.cancel);
  if (job && view.isActive(job)) cancel(job);
  if (dataset.csv) download(dataset.csv);
});
for (const type of ["pointermove", "pointerdown"]) {
  $("job-list").addEventListener(type, () => (pointerMovedAt = performance.now()));
}
document.addEventListener("visibilitychange", () => (token || $("sign-in").hidden) && poll());
addEventListener("resize", draw);
poll();
