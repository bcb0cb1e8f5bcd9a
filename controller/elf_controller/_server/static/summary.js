"use strict";
// The job's headline and figures.

const isActive = job => job.state === "running" || job.state === "recovering";
const hasEnded = job => job.state === "finished" || job.state === "failed";
const stateOf = job => job.stalled ? "stalled" : job.state;

// A word for the job's state, and what there is to say about it. `contact` is "live", "closed" or "lost".
function headline(job, contact) {
  const last = job.events.findLast(({kind}) => ["finish", "stop", "interruption"].includes(kind));
  const step = `at step ${whole(job.step)}`, end = last ? `${step} (${moment(last.time)})` : step;
  const isDeserted = job.workers.every(worker => worker.state === "silent");
  const cause = job.events[job.events.indexOf(last) - 1];
  const hasLeft = cause?.kind === "leave" && cause.step === last.step;
  const why = hasLeft ? `its last worker left (${cause.reason})` : job.reason;

  if (job.state === "finished") return ["finished", `It finished ${end}.`];
  if (job.state === "failed") return ["failed", `It failed ${end}: ${job.reason}.`];
  if (contact === "closed" && job.state === "waiting") return ["stopped", "It had not started."];
  if (contact === "closed" && job.state === "interrupted") return ["stopped", `It stopped unfinished ${end}: ${why}.`];
  if (contact === "closed" && isDeserted && endsInGap(job)) {
    return ["stopped", `It stopped unfinished ${step}, with every worker lost (${job.reason}).`];
  }
  if (contact !== "live") {
    const rest = isActive(job) ? " Workers can train on without the controller." : "";
    return ["unknown", `When last heard of (${moment(job.now)}), it was ${stateOf(job)} ${step}.${rest}`];
  }
  if (job.state === "waiting") return ["waiting", `It has not started${job.reason ? `: ${job.reason}` : ""}.`];
  if (job.state === "interrupted") return ["interrupted", `Training stopped ${end}: ${why}. New workers resume it.`];
  if (job.state === "recovering") {
    return ["recovering", `Training is paused ${step}${isDeserted ? ", and no member answers" : ""} (${job.reason}).`];
  }
  if (job.stalled) {
    const more = job.reason ? `: ${job.reason}` : ". `elf stacks` shows where each member is";
    return ["stalled", `No step for ${duration(job.step_age_seconds)}${more}.`];
  }
  return [job.state, job.reason];
}

function showSummary(job, contact) {
  const end = job.total_steps || job.phase_end, hasBegun = job.goodput !== null;
  const figures = [
    job.phase !== null && ["Phase", whole(job.phase)],
    ["Step", whole(job.step) + (end ? ` / ${whole(end)}` : "")],
    isActive(job) && ["Members", whole(job.members)],
    isActive(job) && ["Samples a second", number(job.samples_per_second)],
    ["Loss", job.loss_is_not_finite ? html("span", {class: "bad"}, "not finite") : number(job.loss)],
    ["Goodput", percent(job.goodput)],
    ["Time lost", hasBegun ? duration(job.lost_seconds) : "–"],
    ["Steps redone", hasBegun ? whole(job.steps_redone) : "–"],
    ["Age of checkpoint", duration(job.checkpoint_age_seconds)],
  ];
  const [state, words] = headline(job, contact);
  document.title = `${state} · ${job.name} · elf`;
  fill("name", job.name);
  fill("state", badge(state));
  fill("headline", words);
  byId("not-finite").hidden = !job.loss_is_not_finite;
  fill("figures", ...figures.filter(Boolean).map(([name, value]) =>
    html("div", {"data-key": name}, html("dt", {}, name), html("dd", {}, value))));
  fill("progress", end ? bar({done: job.step / end}) : "");
}
