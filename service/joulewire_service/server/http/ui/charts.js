// Turns the server's records into elements. Strings only ever become text nodes or attributes.

const IDLE = "(idle)";
const METHODS = ["measured", "attributed", "modelled", "unavailable"]; // the weakest is last
const SVG_TAGS = ["svg", "g", "path", "rect", "line", "text", "title"];
const MAX_ROWS = 200;
const CHART = { height: 168, left: 52, top: 8, bottom: 144 };
export const DAY_MS = 86_400_000;

// element("p.note", {title: "..."}, "text", child). Children that are null or false are left out.
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

export const present = (children) => children.flat(2).filter(Boolean);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const dayOf = (ms) => new Date(ms).toISOString().slice(0, 10);
export const programName = (key) => key?.replace(/^((sha256:)?[0-9a-f]{12})[0-9a-f]{52}$/, "$1…") ?? "(unnamed)";
export const empty = (title, ...advice) => element("p.empty", element("b", title), element("span", advice));

const digits = (value, most = 3) => value.toLocaleString("en", { maximumSignificantDigits: most });
const sum = (values) => (values.includes(null) ? null : values.reduce((a, b) => a + b, 0));
const formatCost = (cost) => (cost === null ? "unknown" : cost < 0.1 ? digits(cost, 2) : cost.toFixed(2));

function quantity(value, unit) {
  if (value === null) return "unknown";
  const rounded = Number(value.toPrecision(3));
  const step = rounded ? Math.max(-3, Math.min(4, Math.floor(Math.log10(Math.abs(rounded)) / 3))) : 0;
  return `${digits(rounded / 1000 ** step)}\u00a0${["n", "µ", "m", "", "k", "M", "G", "T"][step + 3]}${unit}`;
}

function figure(text, method) {
  const modelled = method === "modelled" && text !== "unknown";
  return modelled ? element("span.figure.modelled", `≈\u00a0${text}`) : element("span.figure", text);
}

const tile = (label, value, note) =>
  element("div", element("dt", label), element("dd", value), note && element("dd.note", note));

// Gridlines from 0 to a round number, and the function from a value to its height.
function verticalAxis(largest, unit, width) {
  const half = (largest || 1) / 2;
  const magnitude = 10 ** Math.floor(Math.log10(half));
  const top = 2 * magnitude * [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((each) => each * magnitude >= half * 0.999);
  const y = (value) => CHART.bottom - Math.min(value / top, 1) * (CHART.bottom - CHART.top);
  const grid = [0, top / 2, top].map((value) => [
    element("line.grid", { x1: CHART.left, x2: width, y1: y(value), y2: y(value) }),
    element("text", { x: CHART.left - 8, y: y(value) + 4, "text-anchor": "end" }, quantity(value, unit)),
  ]);
  return { y, top, grid };
}

const tick = (x, anchor, text) => element("text", { x, y: CHART.height - 4, "text-anchor": anchor }, text);
const chart = (label, ...children) => element("svg", { role: "img", "aria-label": label, height: CHART.height }, ...children);

// Power

const wattsOf = (step) => (step.metered_watts ?? 0) + (step.modelled_watts ?? 0);
const fieldsOf = (power) => ["metered_watts", "modelled_watts"].filter((field) => power.some((step) => step[field] !== null));

// Where a reading is missing, the other part alone would pass for the server's power.
function completeSteps(power) {
  const fields = fieldsOf(power);
  return fields.length ? power.filter((step) => fields.every((field) => step[field] !== null)) : [];
}

export function powerFigures(power, isCurrent) {
  const fields = fieldsOf(power);
  const [isMetered, isModelled] = [fields.includes("metered_watts"), fields.includes("modelled_watts")];
  const now = (label, field, method, note) => {
    const watts = isCurrent ? power.at(-1)?.[field] ?? null : null;
    return tile(label, figure(quantity(watts, "W"), method), watts === null ? "no reading" : note);
  };
  const overall = (label, watts) => tile(label, figure(quantity(watts, "W"), isModelled && "modelled"));
  const watts = completeSteps(power).map(wattsOf);
  return [
    (isMetered || !isModelled) && now("Now", "metered_watts", "measured", "measured"),
    isModelled && now(isMetered ? "Without a meter" : "Now", "modelled_watts", "modelled", "modelled, jobs only"),
    watts.length > 0 && [overall("Mean", sum(watts) / watts.length), overall("Peak", Math.max(...watts))],
  ];
}

export function powerChart({ power, step_seconds }, width) {
  const steps = completeSteps(power);
  if (!steps.length) return empty("No reading yet.", "If none comes in a few seconds, see the meters below.");
  const end = power.at(-1).time + step_seconds;
  const minutes = Math.min(4 * Math.ceil((end - power[0].time) / 240), 60); // in whole quarters
  const x = (time) => Math.max(CHART.left, width - ((end - time) / (minutes * 60)) * (width - CHART.left));
  const { y, grid } = verticalAxis(Math.max(...steps.map(wattsOf)), "W", width);

  const runs = []; // of steps with no gap between them
  steps.forEach((step, index) => {
    if (!index || step.time - steps[index - 1].time > 1.5 * step_seconds) runs.push([]);
    runs.at(-1).push(step);
  });

  // Modelled power is stacked on metered power.
  function layer(method, field, floor) {
    if (steps[0][field] === null) return [];
    const points = (run, height) =>
      run.flatMap((step) => [step.time, step.time + step_seconds].map((time) => `${x(time)},${y(height(step))}`));
    const edge = (run) => `M${points(run, (step) => floor(step) + step[field]).join(" ")}`;
    const area = (run) => `${edge(run)} ${points(run, floor).reverse().join(" ")}Z`;
    return runs.map((run) => [
      element(`path.area.${method}`, { d: area(run) }),
      element(`path.edge.${method}`, { d: edge(run) }),
    ]);
  }

  const ticks = (width < 480 ? [1, 0.5, 0] : [1, 0.75, 0.5, 0.25, 0]).map((part) =>
    tick(x(end - part * minutes * 60), { 1: "start", 0: "end" }[part] ?? "middle", part ? `${part * minutes} min ago` : "now"));
  return chart(
    `Power over the last ${minutes} minutes. Its mean and peak are given above.`,
    element("g", grid, ticks),
    element("g", layer("modelled", "modelled_watts", (step) => step.metered_watts ?? 0)),
    element("g", layer("measured", "metered_watts", () => 0)),
  );
}

// Energy

function boundsOf({ low_joules, high_joules }) {
  if (high_joules !== null) return `${quantity(low_joules, "J")} to ${quantity(high_joules, "J")}`;
  return low_joules ? `at least ${quantity(low_joules, "J")}` : "no bounds";
}

const methodOf = (row) => (row.method === "unavailable" ? "a device has no meter or model" : row.method);
const markOf = (row) => `rect.mark.${row.method}${row.key === IDLE ? ".idle" : ""}`;
// The server leaves CO2 and cost out if it has no rate, and may do so if the joules are unknown.
const isRated = (rows, field) => rows.some((row) => row[field] != null);

// One wide bound must not flatten every bar, so bounds may run off the chart.
function extentOf(rows) {
  const largest = rows.reduce((most, row) => Math.max(most, row.joules ?? row.low_joules), 0);
  return Math.min(2 * largest, rows.reduce((most, row) => Math.max(most, row.high_joules), largest)) || 1;
}

export function totals(rows) {
  const total = (field) => sum(rows.map((row) => row[field] ?? null));
  const method = METHODS.findLast((each) => rows.some((row) => row.method === each));
  const idle = rows.find((row) => row.key === IDLE);
  const bounds = boundsOf({ low_joules: total("low_joules"), high_joules: total("high_joules") });
  return element(
    "dl.figures",
    tile("Total", figure(quantity(total("joules"), "J"), method), `${bounds} · ${methodOf({ method })}`),
    idle && tile("Of which idle", figure(quantity(idle.joules, "J"), idle.method), "charged to no job"),
    tile("Jobs", figure(total("jobs").toLocaleString("en"))),
    isRated(rows, "grams_co2") && tile("CO₂", figure(quantity(total("grams_co2"), "g"), method)),
    isRated(rows, "cost") && tile("Cost", figure(formatCost(total("cost")), method), "in the operator's currency"),
  );
}

export function bars(rows, nameOf = (key) => key) {
  const extent = extentOf(rows);
  const x = (joules) => `${Math.min(100 * (joules / extent), 100)}%`;
  const cap = (joules) => element("line.bounds", { x1: x(joules), x2: x(joules), y1: 3, y2: 11 });
  const shown = rows.filter((row, index) => index < MAX_ROWS || row.key === IDLE);
  const items = shown.map((row) => {
    const high = row.high_joules ?? Infinity;
    const facts = [
      row.key !== IDLE && count(row.jobs, "job"),
      row.grams_co2 != null && `${quantity(row.grams_co2, "g")} CO₂`,
      row.cost != null && `cost ${formatCost(row.cost)}`,
    ];
    return element(
      "li",
      { "data-key": row.key },
      element("bdi.name", { title: row.key }, row.key === IDLE ? "Idle and unattributed" : nameOf(row.key)),
      figure(quantity(row.joules, "J"), row.method),
      element(
        "svg",
        { "aria-hidden": true },
        row.joules !== null && element(markOf(row), { width: x(row.joules), y: 1, height: 12, rx: 2 }),
        element("line.bounds", { x1: x(row.low_joules), x2: x(high), y1: 7, y2: 7 }),
        cap(row.low_joules),
        high <= extent && cap(high),
      ),
      element("p.note", element("span", present(facts).join(" · ")), element("span", `${boundsOf(row)} · ${methodOf(row)}`)),
    );
  });
  const more = rows.length - shown.length;
  return [element("ul.bars", items), more > 0 && element("p.note", `The CSV has ${count(more, "more row")}.`)];
}

export const withoutIdle = (rows) => rows.filter((row) => row.key !== IDLE);

export function dayChart(rows, since, today, width) {
  const first = Math.min(Date.parse(since ?? today), Date.parse(rows[0].key));
  const last = Math.max(Date.parse(today), Date.parse(rows.at(-1).key));
  const days = (last - first) / DAY_MS + 1;
  const slot = (width - CHART.left - (days > 366 ? 32 : 16)) / days;
  const x = (ms) => CHART.left + ((ms - first) / DAY_MS + 0.5) * slot;
  const { y, top, grid } = verticalAxis(extentOf(rows), "J", width);
  const thickness = Math.min(slot * 0.7, 56);
  // Narrow days merge into one shape for each method: outlines and bounds would hide the hatching.
  const isMerged = (row) => slot <= 6 && row.joules !== null;
  const outline = (row) => `M${x(Date.parse(row.key)) - slot / 2},${y(0)}V${y(row.joules)}h${slot}V${y(0)}Z`;
  const merged = Object.entries(Object.groupBy(rows.filter(isMerged), (row) => row.method)).map(([method, alike]) =>
    element(`path.mark.merged.${method}`, { d: alike.map(outline).join("") }));
  const columns = rows.filter((row) => !isMerged(row)).map((row) => {
    const middle = x(Date.parse(row.key));
    const high = row.high_joules ?? Infinity;
    const cap = (joules) => `M${middle - 3},${y(joules)}h6`;
    const bounds = `M${middle},${y(row.low_joules)}V${y(high)}${cap(row.low_joules)}${high <= top ? cap(high) : ""}`;
    return element(
      "g",
      element("title", `${row.key}: ${quantity(row.joules, "J")} (${boundsOf(row)}), ${methodOf(row)}`),
      row.joules === null
        ? element("text", { x: middle, y: CHART.top - 3, "text-anchor": "middle" }, "?")
        : element(markOf(row), { x: middle - thickness / 2, width: thickness, y: y(row.joules), height: y(0) - y(row.joules) }),
      element("path.bounds", { d: bounds }),
    );
  });
  const format = { timeZone: "UTC", month: "short", day: "numeric", year: days > 366 ? "numeric" : undefined };
  const ticks = [];
  for (let ms = last; ms >= first; ms -= Math.ceil((format.year ? 96 : 64) / slot) * DAY_MS) {
    ticks.push(tick(x(ms), "middle", new Date(ms).toLocaleDateString("en", format)));
  }
  return chart("Energy by day. Each day's figures follow.", element("g", grid, ticks), element("g", merged, columns));
}

// Jobs and devices

function age(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  const minutes = Math.floor(seconds / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return minutes ? `${minutes} min` : `${seconds} s`;
}

export const isActive = (job) => job.status === "running" || job.status === "queued";

export function jobList(jobs, now) {
  if (!jobs.length) {
    return empty("No job is running or waiting.", "Start one with ", element("code", "client.submit"), " or ", element("code", "joulewire run"), ".");
  }
  const items = jobs.slice(0, MAX_ROWS).map((job) => {
    const name = programName(job.program);
    const state = job.status === "queued" ? "waiting" : job.status;
    const label = `Cancel ${name} of ${job.user}, job ${job.id.slice(0, 8)}`;
    return element(
      `li.${job.status === "running" ? "running" : isActive(job) ? "waiting" : "ended"}`,
      { "data-key": job.id },
      element("bdi.name", { title: `job ${job.id}` }, name),
      element(
        "span.note",
        element("bdi", job.user),
        ["profile", "upload"].includes(job.kind) && ` · ${job.kind}`,
        isActive(job) ? ` · ${state} for ${age(now - Date.parse(job.started ?? job.created))}` : ` · ${state}`,
      ),
      // Not `disabled`, which would drop the keyboard's focus.
      element("button", { "data-cancel": job.id, "aria-label": label, "aria-disabled": !isActive(job) }, "Cancel"),
    );
  });
  const more = jobs.length - items.length;
  return [element("ul", items), more > 0 && element("p.note", `And ${more} more, which `, element("code", "joulewire jobs"), " lists.")];
}

export function deviceList({ devices, meters, workers }) {
  // A card's host has a meter of its own, but no entry among the devices.
  const places = new Map([...devices, ...meters].map(({ node, name, device = name }) => [`${node}/${device}`, [node, device]]));
  const cards = [...places.values()].map(([node, name]) => {
    const isHere = (each) => each.node === node && (each.device ?? each.name) === name;
    const busy = workers.filter(isHere).map((worker) => Number(worker.busy));
    const problem = devices.find(isHere)?.xla_problem;
    const load = busy.length ? `${sum(busy)} of ${count(busy.length, "worker")} busy` : "no workers";
    const sources = meters.filter(isHere).map(({ source, live, detail }) => {
      const state = !live ? "off" : source.endsWith("-model") ? "modelled" : "measured";
      const said = { off: "not in use", modelled: "≈ a model, in use", measured: "a meter, in use" }[state];
      return element("li", element("code", source), " ", element(`span.badge.${state}`, said), element("p.note", detail));
    });
    return element(
      "div.card",
      element("div.heading", element("h3", element("bdi.name", name), " ", element("bdi.note", `on ${node}`)), element("span.note", load)),
      problem && element("p.note", `Only the reference executor runs here: ${problem}`),
      element("ul", sources),
    );
  });
  return cards.length ? cards : element("div.card", empty("No worker is ready.", "Jobs wait until one is. If this lasts, read the server's log."));
}
