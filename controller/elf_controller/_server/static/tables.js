"use strict";
// The lists of workers and of events.

// A column has a `title` and a function for its `cell`. It is left out if it is `optional` and all its cells are empty.
// On a narrow screen the title goes before each cell, unless that is `plain` without it.
function table(columns, items, attributes) {
  const shown = columns.filter(({optional, cell}) => !optional || items.some(item => cell(item) !== ""));
  const head = shown.map(({title, swatch}) =>
    html("th", {scope: "col"}, swatch ? html("span", {class: `dot ${swatch}`}) : "", title));
  const row = item => html("tr", attributes(item), ...shown.map(({title, cell, kind = "", plain}) =>
    html("td", {class: kind, ...(plain ? {} : {"data-label": title})}, cell(item))));
  return html("table", {}, html("thead", {}, html("tr", {}, ...head)), html("tbody", {}, ...items.map(row)));
}

// Only long text wraps, or one long reason would squeeze every short name.
const wrapped = words => words.length > 16 ? html("span", {class: "long"}, words) : words;

const STEP_PARTS = {data: "Data", compute: "Compute", wait: "Wait"};
const stepSeconds = worker => worker.telemetry?.step_seconds || null;

function partsBar(worker) {
  const parts = Object.keys(STEP_PARTS).filter(part => worker[`${part}_seconds`] !== null);
  if (!parts.length || !stepSeconds(worker)) return "";
  return bar(Object.fromEntries(parts.map(part => [part, worker[`${part}_seconds`] / stepSeconds(worker)])));
}

function gpuCell(gpu) {
  if (!gpu) return "";
  const gib = bytes => (bytes / 2 ** 30).toFixed(1);
  const readings = [
    gpu.model,
    gpu.load_percent !== null && `${gpu.load_percent}% load`,
    gpu.memory_total_bytes !== null && `${gib(gpu.memory_used_bytes)}/${gib(gpu.memory_total_bytes)} GiB`,
    gpu.temperature_celsius !== null && `${gpu.temperature_celsius} °C`,
  ];
  return html("span", {}, readings.filter(Boolean).join(", "), html("div", {class: "soft"}, gpu.uuid));
}

const WORKER_COLUMNS = [
  {title: "Rank", cell: worker => String(worker.rank ?? "–")},
  {title: "Replica", optional: true, cell: worker => wrapped(worker.replica)},
  {title: "Name", plain: true, cell: worker => wrapped(worker.name)},
  {title: "Host", cell: worker => wrapped(worker.host)},
  {title: "State", plain: true, cell: worker =>
    html("span", {}, badge(worker.state), worker.slowest ? html("b", {class: "warn"}, " slowest") : "")},
  {title: "Step", cell: worker => duration(stepSeconds(worker))},
  ...Object.entries(STEP_PARTS).map(([part, title]) =>
    ({title, swatch: part, cell: worker => duration(worker[`${part}_seconds`])})),
  {title: "Parts of a step", plain: true, optional: true, cell: partsBar},
  {title: "GPU", kind: "sentence", optional: true, cell: worker => gpuCell(worker.telemetry?.gpu)},
];

const EVENT_COLUMNS = [
  {title: "Time", plain: true, cell: event => moment(event.time)},
  {title: "Step", cell: event => whole(event.step)},
  {title: "Event", plain: true, cell: event => badge(event.kind)},
  {title: "Worker", plain: true, cell: ({worker, replica}) =>
    wrapped(replica ? `${worker} (replica ${replica})` : worker)},
  {title: "Cost", cell: cost},
  {title: "Reason", kind: "sentence", plain: true, cell: event => event.reason},
];

function showTables({workers, events}) {
  const none = html("span", {class: "soft"}, "None");
  fill("workers", workers.length ? table(WORKER_COLUMNS, workers, () => ({})) : none);
  fill("events", events.length ? table(EVENT_COLUMNS, events.toReversed(), ({id}) => ({"data-key": id})) : none);
}
