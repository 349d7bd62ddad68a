// The page that reviews a drive: navigation, the set of frames to label, and the controls.

import { getElement, createElement, enqueueAction, showError } from "./common.js";
import { drawMap, drawTimeline, findTimeOnMap, getReasonColour } from "./review_plots.js";
import { bindShortcuts, getNamedUrl, requestJson, sendWithRetry } from "./workflow.js";

const POLL_INTERVAL_MS = 1000;
const PLAY_INTERVAL_MS = 100;
const LONG_STEP_S = 10;
const MIN_WINDOW_S = 5;
const MARK_TOLERANCE_S = 0.3;
const PROPOSAL_TEXTS = {
  flagged: "the driver flagged it",
  disagreement: "the large model disagrees",
  uncertain: "the model is uncertain",
  unfamiliar: "it is unlike the training data",
  unusual: "its colours are unlike the rest of the drive",
};

const drive = await requestJson("drive");
for (const section of drive.sections) {
  section.changes = section.changes.map(([atS, reason, rateLHa]) => ({ atS, reason, rateLHa }));
}
drive.track = drive.track.map(([atS, eastM, northM]) => ({ atS, eastM, northM }));
let selection = await requestJson("selection");
let moment = null;
let visibleSpan = { startS: 0, endS: Math.max(drive.duration_s, 1) };
let showsOverlay = true;
let playback = null;
let pendingActionCount = 0;
let scrubTargetS = null;
let lastJumpedMark = null;

const formatReason = (reason) => (reason === "no_canopy" ? "gap" : reason.replaceAll("_", " "));
const formatTime = (atS) =>
  new Date(1000 * Math.max(atS, 0)).toISOString().slice(drive.duration_s < 3600 ? 14 : 11, 21);
const isAdded = (name) => selection.added.some((image) => image.name === name);
const waitMs = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

function listMarks() {
  const proposals = selection.proposals.map((proposal) => ({
    ...proposal,
    kind: "proposal",
    description: `Proposed: ${PROPOSAL_TEXTS[proposal.reason]}.`,
  }));
  return [
    ...drive.marks,
    ...proposals,
    ...selection.added.map((image) => ({ ...image, kind: "added" })),
  ];
}

async function runAction(action) {
  pendingActionCount++;
  document.body.ariaBusy = true;
  await enqueueAction(action);
  renderPage();
  pendingActionCount--;
  document.body.ariaBusy = pendingActionCount > 0;
}

/** Load the moment and its image, then show both at once, so that they always match. */
async function showMoment(atS, { camera = moment.camera, step = 0 } = {}) {
  const loadedMoment = await requestJson("moment", {
    camera,
    at_s: Math.min(Math.max(atS, 0), drive.duration_s),
    step,
  });
  const previousUrl = getElement("image").src;
  let hasImage = false;
  try {
    if (loadedMoment.image) {
      const response = await sendWithRetry(
        getNamedUrl("image", loadedMoment.image.name) + (showsOverlay ? "&overlay" : ""),
      );
      getElement("image").src = URL.createObjectURL(await response.blob());
      URL.revokeObjectURL(previousUrl);
      await getElement("image").decode();
      hasImage = true;
    }
  } finally {
    moment = loadedMoment;
    getElement("image").hidden = !hasImage;
    if (moment.at_s < visibleSpan.startS || moment.at_s > visibleSpan.endS) zoomTimeline(1);
    if (!playback)
      history.replaceState(null, "", `#${new URLSearchParams({ camera, at_s: moment.at_s })}`);
  }
}

/** Go to `atS`. While one request is pending, later ones replace each other. */
function scrubTo(atS) {
  const isQueued = scrubTargetS !== null;
  scrubTargetS = atS;
  playback = null;
  if (isQueued) return;
  runAction(() => {
    const targetS = scrubTargetS;
    scrubTargetS = null;
    return showMoment(targetS);
  });
}

function stepFrame(step, event) {
  playback = null;
  if (event.repeat && pendingActionCount) return;
  runAction(() => {
    if (event.shiftKey) return showMoment(moment.at_s + step * LONG_STEP_S);
    return showMoment(moment.image?.at_s ?? moment.at_s, { step });
  });
}

function jumpToMark(kind, isBackwards) {
  playback = null;
  runAction(async () => {
    const marks = listMarks().filter((mark) => mark.kind === kind);
    if (!marks.length) return;
    if (isBackwards) marks.reverse();
    // Several marks can share one time, so the last jump's mark is the start if we are still on it.
    const isOnMark = lastJumpedMark?.kind === kind && lastJumpedMark.at_s === moment.at_s;
    const isInDirection = ({ at_s }) => (isBackwards ? at_s < moment.at_s : at_s > moment.at_s);
    const index = isOnMark
      ? marks.findIndex(
          ({ at_s, camera, description }) =>
            at_s === moment.at_s &&
            camera === lastJumpedMark.camera &&
            description === lastJumpedMark.description,
        ) + 1
      : marks.findIndex(isInDirection);
    lastJumpedMark = marks[index] ?? marks[0];
    await showMoment(lastJumpedMark.at_s, { camera: lastJumpedMark.camera ?? moment.camera });
  });
}

async function togglePlayback() {
  const session = playback ? null : { startMs: performance.now(), startS: moment.at_s };
  playback = session;
  renderPage();
  while (session && playback === session) {
    const atS = session.startS + (performance.now() - session.startMs) / 1000;
    if (atS >= drive.duration_s) playback = null;
    await Promise.all([runAction(() => showMoment(atS)), waitMs(PLAY_INTERVAL_MS)]);
  }
}

/** Add or remove the frame that is on the screen when the key is pressed. */
function toggleMembership() {
  const name = moment.image?.name;
  if (!name) return;
  const isInSet = !isAdded(name);
  runAction(async () => {
    selection = await requestJson("selection", { name, is_in_set: isInSet });
  });
}

async function addProposals() {
  for (const { name } of selection.proposals) {
    selection = await requestJson("selection", { name, is_in_set: true });
    renderPage();
  }
}

function zoomTimeline(factor) {
  const totalS = Math.max(drive.duration_s, 1);
  const lengthS = Math.min(
    Math.max((visibleSpan.endS - visibleSpan.startS) / factor, MIN_WINDOW_S),
    totalS,
  );
  const startS = Math.min(Math.max(moment.at_s - lengthS / 2, 0), totalS - lengthS);
  visibleSpan = { startS, endS: startS + lengthS };
  renderPage();
}

function createSwatch(reason) {
  const swatch = createElement("i");
  swatch.style.background = getReasonColour(reason);
  return swatch;
}

function createSetPointCell(setPoint) {
  if (!setPoint) return createElement("td", {}, "–");
  const { rate_l_ha, reason } = setPoint;
  return createElement(
    "td",
    {},
    createElement("b", {}, `${rate_l_ha} L/ha `),
    createElement("span", {}, createSwatch(reason), formatReason(reason)),
  );
}

function renderPage() {
  if (!moment) return;
  const marks = listMarks();
  const { at_s, image, position } = moment;
  getElement("camera").value = moment.camera;
  getElement("moment").textContent =
    `${formatTime(at_s)} of ${formatTime(drive.duration_s)}, ${moment.distance_m.toFixed(1)} m`;
  getElement("progress").textContent = `${selection.added.length} added to ${drive.set_directory}`;
  getElement("no-image").hidden = Boolean(image);
  if (scrubTargetS === null) getElement("scrubber").value = at_s;
  const isCurrent = (mark) =>
    mark.name
      ? mark.name === image?.name
      : Math.abs(mark.at_s - at_s) <= MARK_TOLERANCE_S &&
        (mark.camera ?? moment.camera) === moment.camera;
  getElement("notice").textContent = marks
    .filter(isCurrent)
    .map(({ description }) => description)
    .filter(Boolean)
    .join(" · ");
  getElement("sections").replaceChildren(
    ...moment.sections.map(({ name, view, now }) =>
      createElement(
        "tr",
        {},
        createElement("th", {}, name),
        createSetPointCell(view),
        createSetPointCell(now),
      ),
    ),
  );
  for (const button of document.querySelectorAll("[data-kind]")) {
    const count = marks.filter(({ kind }) => kind === button.dataset.kind).length;
    const isComputing = button.dataset.kind === "proposal" && selection.progress < 1;
    button.lastChild.textContent = isComputing
      ? `(${Math.round(100 * selection.progress)}%)`
      : `(${count})`;
    button.ariaDisabled = !count;
  }
  getElement("add-proposals").ariaDisabled = selection.proposals.every(({ name }) => isAdded(name));
  getElement("add").ariaDisabled = !image;
  getElement("add").lastChild.textContent = isAdded(image?.name)
    ? "Added. Remove from the set"
    : "Add this frame to the set";
  getElement("play").ariaPressed = Boolean(playback);
  getElement("overlay").ariaPressed = showsOverlay;
  getElement("position").textContent = position
    ? `${position.lat.toFixed(6)}, ${position.lon.toFixed(6)}`
    : "No position fix";
  drawTimeline(getElement("timeline"), drive, marks, visibleSpan, at_s);
  if (drive.track.length) drawMap(getElement("map"), drive, position);
}

const buttonActions = {
  previous: (event) => stepFrame(-1, event),
  next: (event) => stepFrame(1, event),
  play: togglePlayback,
  add: (event) => {
    if (event.detail <= 1) toggleMembership(); // ignore the second click of a double click
  },
  "add-proposals": () => runAction(addProposals),
  "zoom-in": () => zoomTimeline(2),
  "zoom-out": () => zoomTimeline(0.5),
  overlay: () => {
    showsOverlay = !showsOverlay;
    runAction(() => showMoment(moment.at_s));
  },
};

const hashParameters = new URLSearchParams(location.hash.slice(1));
const initialCamera = drive.cameras.includes(hashParameters.get("camera"))
  ? hashParameters.get("camera")
  : drive.cameras[0];
const reasons = new Set(
  drive.sections.flatMap(({ changes }) => changes.map(({ reason }) => reason)),
);
getElement("legend").append(
  ...[...reasons].map((reason) =>
    createElement("span", {}, createSwatch(reason), formatReason(reason)),
  ),
);
getElement("camera").append(
  ...drive.cameras.map((name) => createElement("option", { value: name }, name)),
);
getElement("camera").hidden = drive.cameras.length < 2;
getElement("bundle").textContent = `The overlay is computed now, by ${drive.bundle}.`;
getElement("scrubber").max = drive.duration_s;
getElement("map").hidden = !drive.track.length;
getElement("timeline").style.height = `min(${24 + 30 * drive.sections.length}px, 22dvh)`;
await runAction(() =>
  hashParameters.has("at_s")
    ? showMoment(Number(hashParameters.get("at_s")) || 0, { camera: initialCamera })
    : showMoment(0, { camera: initialCamera, step: -1 }),
);

const shortcuts = {
  "Shift+ArrowLeft": buttonActions.previous,
  "Shift+ArrowRight": buttonActions.next,
  "=": buttonActions["zoom-in"],
};
for (const button of document.querySelectorAll("button")) {
  button.onclick =
    buttonActions[button.id] ?? ((event) => jumpToMark(button.dataset.kind, event.shiftKey));
  if (button.dataset.key) shortcuts[button.dataset.key] = button.onclick;
}
bindShortcuts(shortcuts);
getElement("camera").onchange = ({ target }) => {
  const camera = target.value;
  target.blur();
  runAction(() => showMoment(moment.at_s, { camera }));
};
getElement("scrubber").oninput = () => scrubTo(getElement("scrubber").valueAsNumber);
getElement("timeline").onpointerdown = getElement("timeline").onpointermove = ({
  buttons,
  offsetX,
  target,
}) => {
  if (buttons)
    scrubTo(
      visibleSpan.startS + (offsetX / target.clientWidth) * (visibleSpan.endS - visibleSpan.startS),
    );
};
getElement("timeline").addEventListener(
  "wheel",
  ({ deltaY }) => zoomTimeline(Math.exp(-deltaY / 300)),
  { passive: true },
);
getElement("map").onclick = ({ offsetX, offsetY }) =>
  scrubTo(findTimeOnMap(getElement("map"), drive.track, offsetX, offsetY));
window.addEventListener("resize", renderPage);

while (selection.progress < 1) {
  await waitMs(POLL_INTERVAL_MS);
  const { progress, proposals, error } = await requestJson("selection");
  Object.assign(selection, { progress, proposals, error });
  renderPage();
}
if (selection.error) showError(`No frames could be proposed: ${selection.error}`);
