"use strict";
// Numbers, times and states, as people read them.

const TONES = {
  good: ["running", "finished", "training", "leader", "start", "resume", "join", "finish"],
  warn: ["waiting", "recovering", "joining", "leaving", "leave", "recovery", "warning", "stopped", "unknown"],
  bad: ["interrupted", "failed", "stalled", "silent", "failure", "refusal", "interruption", "stop", "error"],
};
const tone = word => Object.keys(TONES).find(name => TONES[name].includes(word)) ?? "";
const badge = word => html("span", {class: `dot ${tone(word)}`}, word);

const whole = value => Math.round(value).toLocaleString("en-US");
const percent = share => share === null ? "–" : `${(Math.floor(share * 1000) / 10).toFixed(1)}%`;

function number(value) {
  if (value === null) return "–";
  if (Math.abs(value) >= 1e9) return value.toExponential(2);
  return Math.abs(value) >= 1000 ? whole(value) : String(+value.toPrecision(3));
}

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds === 0) return "0 s";
  if (seconds < 0.9995) return `${seconds < 0.001 ? (seconds * 1000).toFixed(2) : number(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

const DAY = new Intl.DateTimeFormat("en-GB", {day: "numeric", month: "short", year: "numeric"});
const CLOCK = new Intl.DateTimeFormat("en-GB", {timeStyle: "medium"});
const isToday = time => new Date(time * 1000).toDateString() === new Date().toDateString();
const moment = (time, dated = !isToday(time)) =>
  (dated ? `${DAY.format(time * 1000)} ` : "") + CLOCK.format(time * 1000);

// Empty for an event that cost nothing by itself, or whose cost is not known yet.
function cost({lost_seconds: seconds, steps_redone: steps}) {
  const redone = steps && `${whole(steps)} ${steps === 1 ? "step" : "steps"} redone`;
  return [seconds !== null && duration(seconds), redone].filter(Boolean).join(", ");
}
