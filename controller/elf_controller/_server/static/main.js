"use strict";
// Polls the controller, and shows the job that the address names.

const PAGE = Math.random().toString(36).slice(2);  // by which a controller that shuts down knows whom it has told
let data = null;  // the last answer, which stays on show when no more come
let trouble = "", timer, newest = 0;

const chosenJob = () => new URLSearchParams(location.hash.slice(1)).get("job");
const link = name => `#${new URLSearchParams({job: name})}`;

function showJobs(jobs, shown, contact) {
  const word = job => job.name === shown?.name ? headline(shown, contact)[0] :
    contact === "live" || hasEnded(job) ? stateOf(job) : "unknown";
  const links = () => [...byId("jobs").children], focused = links().indexOf(document.activeElement);
  fill("jobs", ...jobs.map(job => html("a",
    {href: link(job.name), "data-key": job.name, "aria-current": job.name === chosenJob()},
    html("span", {class: "name"}, job.name), " ", badge(word(job)))));
  if (focused >= 0 && !links().includes(document.activeElement)) {
    (links()[focused] ?? links().at(-1) ?? byId("jobs")).focus();
  }
}

function whyAbsent(name, contact) {
  if (!name) return contact === "live" ? "No jobs yet. One appears here when its first worker arrives." : "No jobs.";
  if (data?.jobs.some(job => job.name === name)) return `The job “${name}” cannot be shown without its controller.`;
  if (contact !== "live") return `The controller had no job “${name}”: it never started, or was forgotten.`;
  return `There is no job “${name}” on this controller: it is gone, or has not begun. It shows here if it appears.`;
}

function show() {
  const contact = data?.closing ? "closed" : trouble ? "lost" : "live";
  const words = {live: "live", closed: "the controller has shut down", lost: trouble}[contact];
  document.body.classList.toggle("stale", contact !== "live");
  fill("connection", html("span", {class: {live: "soft", closed: "dot soft", lost: "dot bad"}[contact]}, words));
  byId("run-error").hidden = !data?.run_error;
  fill("run-error", data?.run_error ? `elf run ended with an error: ${data.run_error}` : "");

  // For a job that it does not have, the controller answers with another.
  const job = data?.job && data.job.name === chosenJob() ? {...data, ...data.job} : null;
  showJobs(data?.jobs ?? [], job, contact);
  byId("job").hidden = !job;
  byId("absent").hidden = Boolean(job) || !data;
  if (!job) {
    document.title = "elf";
    return fill("absent", whyAbsent(chosenJob(), contact));
  }
  showSummary(job, contact);
  showChart("throughput", job, "samples_per_second");
  showChart("loss", job, "loss");
  showTables(job);
}

function askForToken(isNeeded, isWrong) {
  const isNew = isNeeded && byId("login").hidden, hadFocus = byId("login").contains(document.activeElement);
  byId("login").hidden = !isNeeded;
  byId("wrong").hidden = !isWrong;
  if (isNew) byId("token").focus();
  else if (hadFocus && !isNeeded) byId("jobs").focus();
}

async function ask(token) {
  const query = new URLSearchParams({job: chosenJob() ?? "", page: PAGE});
  try {
    const response = await fetch(`data?${query}`,
      {headers: token ? {Authorization: `Bearer ${token}`} : {}, signal: AbortSignal.timeout(10000)});
    if (response.ok) return {answer: await response.json()};
    if (response.status === 401) return {needsToken: true};
    return {error: (await response.text()).slice(0, 200) || `HTTP status ${response.status}`};
  } catch {
    return {error: "the controller does not answer"};
  }
}

async function refresh() {
  clearTimeout(timer);
  const token = sessionStorage.getItem("token"), request = ++newest;
  const {answer = null, needsToken = false, error = ""} = await ask(token);
  if (request !== newest) return;
  timer = setTimeout(refresh, 1000);
  trouble = error;
  if (!error) {
    data = answer;
    askForToken(needsToken, needsToken && Boolean(token));
    // From now on the address names the job, so that a newer one does not take its place.
    if (data?.job && !chosenJob()) history.replaceState(null, "", link(data.job.name));
  }
  show();
}

byId("login").addEventListener("submit", event => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  refresh();
});
addEventListener("hashchange", refresh);
addEventListener("resize", show);
refresh();
