// The mask editor's page: navigation, saving, and the controls.

import { getElement, enqueueAction, sendRequest } from "./common.js";
import { MaskEditor } from "./mask_editor.js";
import { decodeRuns, encodeRuns } from "./mask_tools.js";
import {
  SessionStack,
  bindShortcuts,
  findInitialIndex,
  findNextUnfinished,
  getNamedUrl,
  isRepeatedClick,
  renderProgress,
  requestJson,
  sendWithRetry,
  setNameInUrl,
} from "./workflow.js";

const STATUS_TEXTS = { draft: "Saved, not yet accepted", done: "Accepted", set_aside: "Set aside" };
const ZOOM_STEP = 1.5;

const editor = new MaskEditor(getElement("canvas"), handleEdit);
const finishedNames = new SessionStack("finishedNames");
let images = [];
let currentIndex = 0;
let state = null; // the server's last response for the current image
let draft = null; // the kind, status and labelled channels, with changes that are not saved yet
let displayedAtMs = 0;
let pendingCommandCount = 0;
let pendingSaveCount = 0;

const getCurrentName = () => images[currentIndex].name;
const getOutlineChannel = () => (draft.kind === "canopy" ? "foliage" : "subject_leaf");

/** Queue `command`, which may replace the mask. Editing and accepting wait until it is done. */
function runCommand(command) {
  editor.releaseTool();
  pendingCommandCount++;
  renderControls();
  enqueueAction(command).then(() => {
    pendingCommandCount--;
    renderControls();
  });
}

async function showImage(index) {
  currentIndex = Math.min(Math.max(index, 0), images.length - 1);
  const name = getCurrentName();
  setNameInUrl(name);
  state = draft = null;
  editor.setLabel(null);
  editor.view.setImage(null);
  renderControls();
  try {
    const [loadedState, imageResponse] = await Promise.all([
      requestJson(getNamedUrl("label", name)),
      sendWithRetry(getNamedUrl("image", name)),
    ]);
    editor.view.setImage(await createImageBitmap(await imageResponse.blob()));
    showState(loadedState);
    displayedAtMs = performance.now();
  } finally {
    await refreshImages();
  }
  // The server caches its proposal, so the next image opens without waiting for the model.
  const nextImage = images[findNextUnfinished(images, currentIndex)];
  if (nextImage && nextImage.name !== name)
    sendRequest(getNamedUrl("label", nextImage.name)).catch(() => {});
}

async function refreshImages() {
  const currentImage = images[currentIndex];
  ({ images } = await requestJson("images"));
  if (!currentImage) return;
  currentIndex = images.findIndex(({ name }) => name === currentImage.name);
  if (currentIndex < 0) currentIndex = images.push({ ...currentImage, status: "unreadable" }) - 1;
}

/** Replace everything on the page, unsaved changes included, by `loadedState`. */
function showState(loadedState) {
  const { kind, status, labelled_channels, bits } = loadedState;
  draft = { kind, status, labelled_channels };
  if (kind === "canopy" && editor.channel === "subject_leaf") editor.channel = "foliage";
  editor.setLabel({ bitMask: decodeRuns(loadedState), bits, ...getOverlayOptions() });
  getElement("hint").textContent = "";
  applyState(loadedState);
}

function applyState(newState) {
  state = newState;
  images[currentIndex].status = state.is_saved ? state.status : "new";
  editor.label.captions = (state.kind === "sheet" ? state.regions : []).map(
    ({ box, severity_pct }) => ({
      x: box[0] * state.width,
      y: box[1] * state.height,
      text: `${severity_pct.toFixed(1)}%`,
    }),
  );
  editor.view.requestDraw();
}

function getOverlayOptions() {
  const showsFoliage = editor.channel === "foliage" || draft.labelled_channels.includes("foliage");
  return { outlineChannel: getOutlineChannel(), showsFoliage };
}

/** POST a change. If it is refused, show what is stored, so that the page never differs from it. */
async function sendChange(path, fields) {
  try {
    return await requestJson(path, { name: getCurrentName(), revision: state.revision, ...fields });
  } catch (error) {
    await showImage(currentIndex);
    if (error.status === 409)
      error.message +=
        ". This is the newer version; repeat your last change if it is still needed.";
    throw error;
  }
}

function saveDraft(changes) {
  const editedDraft = Object.assign(draft, changes);
  const fields = { ...draft, ...encodeRuns(editor.label.bitMask) };
  pendingSaveCount++;
  renderOverlay();
  renderControls();
  enqueueAction(async () => {
    if (editedDraft !== draft)
      throw new Error("your last changes were based on an older version of this label.");
    applyState(await sendChange("label", fields));
  }).then(() => {
    pendingSaveCount--;
    renderControls();
  });
}

function handleEdit(changedCount, wasErasing) {
  const isSymptom = editor.channel === "lesion" || editor.channel === "other_symptom";
  const isOutside = !changedCount && isSymptom && !wasErasing;
  getElement("hint").textContent = isOutside
    ? "Nothing changed. Symptoms are painted only inside the outline; extend that first."
    : "";
  if (!changedCount) return;
  const channels = new Set(draft.labelled_channels);
  if (editor.channel !== "ignore") channels.add(editor.channel);
  saveDraft({
    labelled_channels: [...channels],
    status: draft.status === "done" ? "done" : "draft",
  });
}

function finishImage(status, event) {
  if (pendingCommandCount || !state || isRepeatedClick(event, displayedAtMs)) return;
  editor.closePolygon();
  const finishedDraft = draft;
  runCommand(async () => {
    if (finishedDraft !== draft)
      throw new Error("the label was reloaded. Check it, and try again.");
    showState(await sendChange("label", { ...draft, status, ...encodeRuns(editor.label.bitMask) }));
    finishedNames.push(getCurrentName());
    await refreshImages();
    const nextIndex = findNextUnfinished(images, currentIndex);
    if (nextIndex >= 0) await showImage(nextIndex);
  });
}

/** Undo this image's last change or, if it has none, the acceptance of the previous image. */
function undoChange() {
  if (editor.vertices.length) return editor.removeVertex();
  runCommand(async () => {
    if (!state?.can_undo) {
      const name = finishedNames.pop();
      const index = images.findIndex((image) => image.name === name);
      if (index < 0) return;
      await showImage(index);
    } else if (finishedNames.peek() === getCurrentName()) {
      finishedNames.pop();
    }
    showState(await sendChange("undo"));
  });
}

const redoChange = () => runCommand(async () => state && showState(await sendChange("redo")));
const resetLabel = (kind) =>
  runCommand(async () => state && showState(await sendChange("reset", { kind })));
const showAdjacentImage = (step) => runCommand(() => showImage(currentIndex + step));

function changeKind(kind) {
  if (kind === "canopy" || draft.kind === "canopy") resetLabel(kind);
  else saveDraft({ kind });
}

function changeEditor(settings) {
  editor.releaseTool();
  if (settings.channel === "subject_leaf" && draft?.kind === "canopy") return;
  if (settings.tool) editor.cancelPolygon();
  Object.assign(editor, settings);
  renderOverlay();
  renderControls();
}

function renderOverlay() {
  if (!editor.label) return;
  const options = getOverlayOptions();
  if (Object.keys(options).every((key) => options[key] === editor.label[key])) return;
  editor.view.renderMasks(Object.assign(editor.label, options));
}

function toggleMasks() {
  editor.view.showsMasks = !editor.view.showsMasks;
  editor.view.requestDraw();
  renderControls();
}

function stepSlider(steps) {
  const slider = getElement(
    editor.tool === "grow" || editor.tool === "similar" ? "tolerance" : "brushDiameterPx",
  );
  slider.stepUp(steps);
  slider.oninput();
}

function describeMeasurements({ kind, regions }) {
  if (!regions.length) return kind === "canopy" ? "No foliage" : "No leaf";
  if (kind === "sheet") return `${regions.length} ${regions.length === 1 ? "leaf" : "leaves"}`;
  const [{ severity_pct, canopy_cover, has_model_figures }] = regions;
  const cover = kind === "canopy" ? `, cover ${(100 * canopy_cover).toFixed(1)}%` : "";
  return `Severity ${severity_pct.toFixed(1)}%${cover}${has_model_figures ? "" : " (edited)"}`;
}

function describeStatus() {
  if (pendingSaveCount) return "Saving…";
  if (!state) return pendingCommandCount ? "Loading…" : "This image cannot be opened.";
  return state.is_saved ? STATUS_TEXTS[state.status] : "The model's mask";
}

function renderControls() {
  editor.isEnabled = Boolean(state) && !pendingCommandCount;
  document.body.ariaBusy = pendingCommandCount + pendingSaveCount > 0;
  if (images.length) renderProgress(images, currentIndex);
  getElement("figures").textContent = state ? describeMeasurements(state) : "";
  getElement("status").textContent = describeStatus();
  getElement("notice").textContent = state?.notice ?? "";
  getElement("kind").value = draft?.kind ?? "";
  getElement("kind").disabled = !editor.isEnabled;
  getElement("canvas").className = editor.tool;
  getElement("erase").ariaPressed = editor.isErasing;
  getElement("hide").ariaPressed = !editor.view.showsMasks;
  getElement("undo").ariaDisabled = !state?.can_undo && !finishedNames.peek();
  getElement("redo").ariaDisabled = !state?.can_redo;
  getElement("brush-setting").hidden = editor.tool === "grow" || editor.tool === "similar";
  getElement("tolerance-setting").hidden = !getElement("brush-setting").hidden;
  for (const button of toolButtons) button.ariaPressed = button.dataset.tool === editor.tool;
  for (const button of channelButtons) {
    button.ariaPressed = button.dataset.channel === editor.channel;
    button.disabled = button.dataset.channel === "subject_leaf" && draft?.kind === "canopy";
  }
  for (const checkbox of channelCheckboxes) {
    checkbox.checked = Boolean(draft?.labelled_channels.includes(checkbox.value));
    checkbox.disabled =
      !editor.isEnabled || (checkbox.value === "subject_leaf" && draft.kind === "canopy");
  }
}

const toolButtons = [...document.querySelectorAll("[data-tool]")];
const channelButtons = [...document.querySelectorAll("[data-channel]")];
const channelCheckboxes = [...document.querySelectorAll("#channels input")];
const buttonActions = {
  previous: () => showAdjacentImage(-1),
  skip: () => showAdjacentImage(1),
  undo: undoChange,
  redo: redoChange,
  accept: (event) => finishImage("done", event),
  "set-aside": (event) => finishImage("set_aside", event),
  reset: () => resetLabel(draft?.kind),
  clear: () => editor.clearChannel(),
  erase: () => changeEditor({ isErasing: !editor.isErasing }),
  hide: toggleMasks,
  "zoom-in": () => editor.zoomBy(ZOOM_STEP),
  "zoom-out": () => editor.zoomBy(1 / ZOOM_STEP),
  fit: () => editor.view.fitImage(),
};
const shortcuts = {
  Enter: (event) => (editor.vertices.length ? editor.closePolygon() : finishImage("done", event)),
  Escape: () => (editor.stroke ? editor.cancelStroke() : editor.cancelPolygon()),
  Backspace: () => editor.removeVertex(),
  " ": () => editor.pressTool(),
  "=": buttonActions["zoom-in"],
  "[": () => stepSlider(-2),
  "]": () => stepSlider(2),
  "Control+z": undoChange,
  "Control+y": redoChange,
  "Control+Shift+z": redoChange,
};
for (const button of document.querySelectorAll("button")) {
  const { key, ...settings } = button.dataset;
  const action = buttonActions[button.id] ?? (() => changeEditor(settings));
  if (key) shortcuts[key] = action;
  button.onclick = (event) => {
    action(event);
    // After a click on a setting, Enter accepts the image and Space paints.
    if (event.detail && button.closest("#settings"))
      getElement("canvas").focus({ preventScroll: true });
  };
}
for (const [key, steps] of Object.entries({
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
})) {
  const moveCursor = () => {
    getElement("canvas").focus({ preventScroll: true });
    editor.moveCursor(...steps);
  };
  shortcuts[`Shift+${key}`] = moveCursor;
  shortcuts[key] = () => {
    if (editor.stroke || editor.vertices.length) moveCursor();
    else if (steps[0]) showAdjacentImage(steps[0]);
  };
}
bindShortcuts(shortcuts);
document.addEventListener("keyup", (event) => event.key === " " && editor.releaseTool());
window.addEventListener("blur", () => editor.releaseTool());
window.addEventListener("beforeunload", (event) => pendingSaveCount && event.preventDefault());
for (const id of ["brushDiameterPx", "tolerance"]) {
  getElement(id).value = editor[id];
  getElement(id).oninput = () => {
    editor[id] = getElement(id).valueAsNumber;
    editor.view.requestDraw();
  };
}
for (const checkbox of channelCheckboxes) {
  checkbox.onchange = () =>
    saveDraft({
      labelled_channels: channelCheckboxes
        .filter((input) => input.checked)
        .map((input) => input.value),
    });
}
getElement("kind").onchange = () => {
  changeKind(getElement("kind").value);
  getElement("canvas").focus({ preventScroll: true });
};
getElement("images").onchange = ({ target: { selectedIndex } }) => {
  runCommand(() => showImage(selectedIndex));
  getElement("canvas").focus({ preventScroll: true });
};

runCommand(async () => {
  await refreshImages();
  await showImage(findInitialIndex(images));
});
