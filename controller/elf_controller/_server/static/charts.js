"use strict";
// A figure over time, with the job's gaps and events.

const LETTER_WIDTH = 7;
const isGap = point => point.samples_per_second === null && point.loss === null;
const endsInGap = ({points}) => points.slice(-1).some(isGap);
const label = (text, x, y, anchor, kind = "soft") => svg("text", {x, y, "text-anchor": anchor, class: kind}, text);

// Round values that span the data and zero.
function ticks(values) {
  const low = Math.min(0, ...values), high = Math.max(0, ...values) || (low ? 0 : 1);
  const rough = Math.max((high - low) / 4, 1e-300), unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find(factor => unit * factor >= rough * 0.999);
  const first = Math.floor(low / step);
  return Array.from({length: Math.ceil(high / step) - first + 1}, (_, index) => (first + index) * step);
}

function tickText(value) {
  const isExtreme = value !== 0 && (Math.abs(value) >= 1e15 || Math.abs(value) < 1e-3);
  return value.toLocaleString("en-US", {notation: isExtreme ? "scientific" : "compact", maximumSignificantDigits: 3});
}

function showChart(id, job, field) {
  const {width, height} = byId(id).getBoundingClientRect();
  const frame = {left: 48, right: width - 8, top: 36, bottom: height - 20};
  const {left, right, top, bottom} = frame, {points} = job;
  const values = points.map(point => point[field]).filter(value => value !== null);
  if (!values.length) return fill(id, label("No data", width / 2, height / 2, "middle"));

  const start = points[0].time, isDown = job.state === "interrupted";
  const end = Math.max(points.at(-1).time, job.events.at(-1)?.time ?? 0, isDown ? job.now : 0, start + 1);
  const bounded = value => Math.max(-1e300, Math.min(value, 1e300));  // or the axis would overflow
  const levels = ticks(values.map(bounded));
  const x = time => left + (right - left) * Math.max(time - start, 0) / (end - start);
  const y = value => bottom - (bottom - top) * (bounded(value) - levels[0]) / (levels.at(-1) - levels[0]);

  const grid = levels.flatMap(level => [
    svg("line", {x1: left, x2: right, y1: y(level), y2: y(level), class: "grid"}),
    label(tickText(level), left - 6, y(level) + 4, "end"),
  ]);
  const path = points.map((point, index) => point[field] === null ? "" :
    `${(points[index - 1]?.[field] ?? null) === null ? "M" : "L"}${x(point.time)} ${y(point[field])}h0`);
  fill(id,
    svg("g", {}, ...grid),
    svg("g", {class: "times"}, ...timeLabels(start, end, frame)),
    svg("g", {}, ...gaps(points, isDown, end).map(gap => band(gap, x, frame))),
    svg("path", {d: path.join(""), class: "curve"}),
    svg("g", {}, ...markers(job.events.filter(event => event.time >= start - 1), x, frame)));
}

function timeLabels(start, end, {left, right, bottom}) {
  const dated = !isToday(start) || !isToday(end), room = moment(start, dated).length * LETTER_WIDTH;
  const isTight = right - left < 2 * room;
  const text = time => isTight && dated ? moment(time, dated).replace(/ \d{4}( .*):\d\d$/, "$1") : moment(time, dated);
  const at = (time, x, anchor) => label(text(time), x, bottom + 16, anchor);
  const middle = right - left > 3.3 * room ? [at((start + end) / 2, (left + right) / 2, "middle")] : [];
  return [at(start, left, "start"), ...middle, at(end, right, "end")];
}

// When each begins and ends.
function gaps(points, isDown, end) {
  const found = [];
  points.forEach((point, index) => {
    const next = points[index + 1], until = next?.time ?? end;
    if (isGap(point) && found.at(-1)?.[1] === point.time) found.at(-1)[1] = until;
    else if (isGap(point) || (isDown && !next)) found.push([point.time, until]);
  });
  return found;
}

function band([from, until], x, {top, bottom}) {
  const width = Math.max(x(until) - x(from), 1), text = `${duration(until - from)} gap`;
  const fits = width > text.length * LETTER_WIDTH;
  return svg("g", {class: "gap"},
    svg("title", {}, `No training was seen from ${moment(from)} to ${moment(until)}`),
    svg("rect", {x: x(from), y: top, width, height: bottom - top}),
    fits ? label(text, x(from) + width / 2, (top + bottom) / 2, "middle") : "");
}

// Every event gets a line. Of several close together, the costliest or else the first lies on top, and is named.
function markers(events, x, {top, bottom, right}) {
  const taken = [];
  return events.toSorted((a, b) => (b.lost_seconds ?? 0) - (a.lost_seconds ?? 0)).map(event => {
    const lost = event.lost_seconds === null ? "" : duration(event.lost_seconds);
    const at = x(event.time), room = Math.max(event.kind.length, lost.length) * LETTER_WIDTH;
    const middle = Math.min(at, right - room / 2), from = middle - room / 2, until = middle + room / 2;
    const price = cost(event) && `\nCost: ${cost(event)}`;
    const marker = svg("g", {class: `marker ${tone(event.kind)}`, "data-key": event.id},
      svg("title", {}, `${moment(event.time)} ${`${event.kind} ${event.worker}`.trim()}: ${event.reason}${price}`),
      svg("line", {x1: at, x2: at, y1: top - 6, y2: bottom}), svg("circle", {cx: at, cy: top - 6, r: 3.5}));
    if (taken.every(other => until <= other.from || from >= other.until)) {
      taken.push({from, until});
      marker.append(label(event.kind, middle, lost ? 10 : 22, "middle", "kind"));
      if (lost) marker.append(label(lost, middle, 22, "middle", "cost"));
    }
    return marker;
  }).reverse();
}
