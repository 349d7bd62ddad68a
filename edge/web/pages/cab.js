import { fitAlerts, renderAlerts } from "./cab_alerts.js";
import { renderMap } from "./cab_map.js";
import { getElement, createElement, enqueueAction, sendRequest, showError } from "./common.js";

const STATE_INTERVAL_MS = 150;
const VIEW_INTERVAL_MS = 200;
const TRACK_INTERVAL_MS = 1000;
const STATE_TIMEOUT_MS = 1000;
const REQUEST_TIMEOUT_MS = 2000;
const ERROR_DISPLAY_MS = 6000;
const CONFIRMATION_MS = 2000;
const FLAG_LABEL = getElement("flag").textContent;
const LOW_TANK_FRACTION = 0.1;
const MAX_SECTION_COLUMNS = 4;
const REASON_LABELS = {
  standstill: "standing",
  speed_lost: "SPEED LOST",
  camera_fault: "CAMERA FAULT",
  no_canopy: "gap",
};
const CONNECTION_LOST = {
  title: "NO CONNECTION",
  advice:
    "This page cannot say what is being sprayed. Look at the nozzles; the master switch stops them.",
};
const TOKEN_REJECTED = {
  title: "TOKEN NOT VALID",
  advice:
    "The machine answers, but no longer accepts this tablet. Open the page with the new token.",
};

let machine = null;
let state = null;
let track = [];
let field = { key: null, outlines: [] };
let lastStateTimeMs = -Infinity;
let errorTimer;

/** Run `action` every `intervalMs` while `shouldContinue()`. Calls never overlap, so none queue up. */
async function pollRepeatedly(intervalMs, action, shouldContinue = () => true) {
  while (shouldContinue()) {
    const delay = new Promise((resolve) => setTimeout(resolve, intervalMs));
    await action().catch((error) => {
      if (error instanceof TypeError) reportError(error); // a failed request is only retried
    });
    await delay;
  }
}

async function fetchJson(path, timeoutMs = REQUEST_TIMEOUT_MS) {
  return (await sendRequest(path, null, timeoutMs)).json();
}

async function postInput(path, body, onSuccess = () => {}) {
  await enqueueAction(async () => onSuccess(await sendRequest(path, body, REQUEST_TIMEOUT_MS)));
  clearTimeout(errorTimer);
  errorTimer = setTimeout(() => showError(null), ERROR_DISPLAY_MS);
}

/** Choose the number of columns that makes the views largest. */
function layOutCameras() {
  const { clientWidth: width, clientHeight: height, children } = getElement("cameras");
  const aspectRatios = [...children].map(
    (view) => Number(view.style.getPropertyValue("--ratio")) || 1.6,
  );
  const computeArea = (columns) =>
    aspectRatios.reduce((area, ratio) => {
      const cellHeight = height / Math.ceil(aspectRatios.length / columns);
      return area + Math.min(width / columns, cellHeight * ratio) ** 2 / ratio;
    }, 0);
  const candidates = aspectRatios.map((_, index) => index + 1);
  getElement("cameras").style.setProperty(
    "--columns",
    candidates.sort((a, b) => computeArea(b) - computeArea(a))[0] ?? 1,
  );
}

function createView({ name, sideways }, index) {
  const image = createElement("img", { alt: "" });
  const bands = machine.sections
    .filter((section) => section.camera === name)
    .map((section) => {
      const band = createElement(
        "div",
        { className: "band" },
        createElement("span", {}, section.name),
      );
      const start = `${100 * section.band[0]}%`;
      const end = `${100 * (1 - section.band[1])}%`;
      band.style.inset = sideways ? `${start} 0 ${end} 0` : `0 ${end} 0 ${start}`;
      return band;
    });
  const frame = createElement("div", { className: "frame" }, image, ...bands);
  const view = createElement(
    "figure",
    { className: "view" },
    frame,
    createElement("figcaption", {}, name),
  );
  image.onload = () => {
    const ratio = String(image.naturalWidth / image.naturalHeight);
    if (ratio === view.style.getPropertyValue("--ratio")) return;
    view.style.setProperty("--ratio", ratio);
    layOutCameras();
  };
  const { run } = machine;
  pollRepeatedly(
    VIEW_INTERVAL_MS,
    async () => {
      if (document.hidden) return;
      const response = await sendRequest(`views/${index}`, null, REQUEST_TIMEOUT_MS);
      const previousUrl = image.src;
      image.src = URL.createObjectURL(await response.blob());
      URL.revokeObjectURL(previousUrl);
    },
    () => machine.run === run,
  );
  return view;
}

function createSectionTile({ name }) {
  return createElement(
    "div",
    { className: "section" },
    createElement("span", { className: "name" }, name),
    createElement("b"),
    createElement("span"),
    createElement("button", { onclick: () => postInput("press", { pulse: name }) }),
  );
}

async function buildPage() {
  machine = await fetchJson("machine");
  track = [];
  document.title = `edge: ${machine.device}`;
  getElement("cameras").replaceChildren(...machine.cameras.map(createView));
  getElement("sections").replaceChildren(...machine.sections.map(createSectionTile));
  const rowCount = Math.ceil(machine.sections.length / MAX_SECTION_COLUMNS);
  getElement("sections").style.setProperty(
    "--columns",
    Math.ceil(machine.sections.length / rowCount),
  );
  getElement("job").replaceChildren(
    new Option("No job", ""),
    ...machine.jobs.map((name) => new Option(name, name)),
  );
  getElement("job").hidden = !machine.jobs.length;
  getElement("tank").hidden = !machine.tank_capacity_l;
  layOutCameras();
}

/** Return why the machine is not known to be working normally, or null. */
function getWarning() {
  if (state.mode === "off") return "NOT SPRAYING";
  if (state.may_override) return "NOT SPRAYING: the position is unknown";
  if (state.observing) return `NOT SPRAYING: ${state.observing}`;
  if (state.receiver === "master_off") return "NOT SPRAYING: the master switch is off";
  if (state.receiver === "absent") return "NO RECEIVER: nothing is known to be sprayed";
  return null;
}

function renderBanner() {
  const warning = getWarning();
  const isOpen = state.sections.some((section) => section.rate_l_ha > 0);
  const [firstFault, ...otherFaults] = state.faults;
  const suffix = otherFaults.length ? ` (1 of ${state.faults.length})` : "";
  getElement("mode").textContent = state.mode.toUpperCase();
  getElement("headline").textContent = warning ?? (isOpen ? "SPRAYING" : "ALL SECTIONS CLOSED");
  getElement("faults").textContent = firstFault ? `FAULT${suffix}: ${firstFault}` : "";
  getElement("state").className = firstFault
    ? "fault"
    : warning || state.mode === "uniform"
      ? "caution"
      : "";
  getElement("override").hidden = !state.may_override;
  getElement("new-application").hidden = !state.has_overlap_control;
  document.body.classList.toggle("faulty", Boolean(firstFault));
  for (const button of getElement("modes").children)
    button.setAttribute("aria-pressed", button.value === state.mode);
}

function describeSection(section) {
  if (!section) return { style: "closed", rate: "–", label: "not commanded" };
  if (state.receiver === "master_off")
    return { style: "closed", rate: "0 L/ha", label: "master off" };
  const rate = `${Math.round(section.rate_l_ha)} L/ha`;
  const label = REASON_LABELS[section.reason] ?? section.reason.replaceAll("_", " ");
  if (!section.rate_l_ha) return { style: "closed", rate, label };
  if (state.receiver === "absent") return { style: "unconfirmed", rate: `${rate}?`, label };
  return { style: section.reason, rate, label };
}

function renderSections() {
  for (const [index, tile] of [...getElement("sections").children].entries()) {
    const { style, rate, label } = describeSection(state.sections[index]);
    const [, rateElement, labelElement, pulseButton] = tile.children;
    tile.className = `section ${style}`;
    rateElement.textContent = rate;
    labelElement.textContent = label;
    pulseButton.disabled = !state.may_pulse;
    pulseButton.textContent = state.may_pulse ? "Pulse" : "Pulse at a standstill";
  }
}

function renderCameraCaptions() {
  for (const [index, view] of [...getElement("cameras").children].entries()) {
    const { name, fault } = state.cameras[index];
    view.classList.toggle("faulty", Boolean(fault));
    view.lastChild.textContent = fault ? `${name}: ${fault}` : name;
  }
}

function formatLitres(litres) {
  return litres.toFixed(litres < 100 ? 1 : 0);
}

function renderMetrics() {
  getElement("kmh").textContent = state.kmh === null ? "?" : state.kmh.toFixed(1);
  getElement("used").textContent = formatLitres(state.used_l);
  getElement("basis").textContent = state.reported ? "L used" : "L commanded";
  getElement("saved").textContent =
    state.saved_l === null ? "–" : formatLitres(Math.abs(state.saved_l));
  getElement("saving").textContent = state.saved_l < -0.05 ? "L extra" : "L saved";
  const area = state.tank_ha === null ? "" : `\nfor ${state.tank_ha.toFixed(2)} ha`;
  getElement("tank").textContent =
    state.tank_l === null ? "Enter tank level" : `Tank ${Math.floor(state.tank_l)} L${area}`;
  getElement("tank").classList.toggle(
    "low",
    state.tank_l !== null && state.tank_l < LOW_TANK_FRACTION * machine.tank_capacity_l,
  );
  if (document.activeElement !== getElement("job")) getElement("job").value = state.job ?? "";
  getElement("details").textContent = state.details;
}

function showDisconnectedScreen({ title, advice }) {
  getElement("lost-title").textContent = title;
  getElement("lost-advice").textContent = advice;
  getElement("lost").hidden = false;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

async function refreshState() {
  try {
    const nextState = await fetchJson("state", STATE_TIMEOUT_MS);
    if (nextState.run !== machine?.run) await buildPage();
    state = nextState;
  } catch (error) {
    showDisconnectedScreen(error.status === 403 ? TOKEN_REJECTED : CONNECTION_LOST);
    return;
  }
  // A dialog must not cover a new fault.
  if (state.faults.length && !document.body.classList.contains("faulty")) {
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  }
  renderBanner();
  renderSections();
  renderCameraCaptions();
  renderMetrics();
  renderAlerts(state.alerts);
  lastStateTimeMs = performance.now();
  if (!getElement("lost").hidden) showError(null);
  getElement("lost").hidden = true;
}

async function refreshTrack() {
  if (!state) return;
  const key = `${state.run} ${state.job}`;
  if (field.key !== key) field = { key, outlines: await fetchJson("outlines", 5000) };
  const points = track;
  points.push(...(await fetchJson(`track?from=${points.length}`, 5000)));
  renderMap(track, field.outlines, machine, state.reported);
}

for (const button of getElement("modes").children)
  button.onclick = () => postInput("press", { mode: button.value });
getElement("job").onchange = () => {
  postInput("press", { job: getElement("job").value });
  getElement("job").blur();
};
getElement("flag").onclick = () =>
  postInput("press", { flag: true }, () => {
    getElement("flag").textContent = "Kept";
    setTimeout(() => (getElement("flag").textContent = FLAG_LABEL), CONFIRMATION_MS);
  });
getElement("override").onclick = () => postInput("press", { override: true });
getElement("new-application").onclick = () => getElement("application-dialog").showModal();
getElement("application-dialog").onsubmit = ({ submitter }) => {
  if (submitter.value === "start") postInput("press", { new_application: true });
};
getElement("setup").onclick = () => {
  getElement("setup").setAttribute("aria-pressed", document.body.classList.toggle("setup"));
  fitAlerts();
};
getElement("tank").onclick = () => {
  Object.assign(getElement("tank-level"), {
    value: machine.tank_capacity_l,
    max: machine.tank_capacity_l,
  });
  getElement("tank-dialog").showModal();
};
getElement("tank-dialog").onsubmit = ({ submitter }) => {
  if (submitter.value === "set")
    postInput("tank", { level_l: getElement("tank-level").valueAsNumber });
};
new ResizeObserver(layOutCameras).observe(getElement("cameras"));
addEventListener("resize", fitAlerts);

pollRepeatedly(STATE_INTERVAL_MS, refreshState);
pollRepeatedly(TRACK_INTERVAL_MS, refreshTrack);
// A watchdog, for when the updates stop without an error, as on a tablet that wakes from sleep.
setInterval(() => {
  if (getElement("lost").hidden && performance.now() - lastStateTimeMs > STATE_TIMEOUT_MS)
    showDisconnectedScreen(CONNECTION_LOST);
}, 100);
