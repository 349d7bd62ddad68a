// The class labelling page: a key press assigns a class to the current image.

import { getElement, createElement, enqueueAction } from "./common.js";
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

const CLASS_KEYS = "1234567890abcdefghijklmnopqrstvwxyz"; // U is undo

const undoSteps = new SessionStack("undoSteps");
let images = [];
let classNames = [];
let currentIndex = 0;
let displayedAtMs = 0;
let pendingActionCount = 0;

function runAction(action) {
  pendingActionCount++;
  document.body.ariaBusy = true;
  enqueueAction(action).then(() => {
    renderPage();
    pendingActionCount--;
    document.body.ariaBusy = pendingActionCount > 0;
  });
}

function applyListing(listing) {
  const currentName = images[currentIndex]?.name;
  images = listing.images;
  currentIndex = Math.max(
    images.findIndex(({ name }) => name === currentName),
    0,
  );
  const newNames = listing.classes.filter((name) => !classNames.includes(name));
  for (const name of newNames) addClassButton(name);
}

// Buttons are only ever appended, so that a class keeps its key.
function addClassButton(name) {
  const key = CLASS_KEYS[classNames.length];
  classNames.push(name);
  const onclick = (event) => {
    if (!pendingActionCount && !isRepeatedClick(event, displayedAtMs))
      runAction(() => assignClass(name));
  };
  if (key) shortcuts[key] = () => runAction(() => assignClass(name));
  getElement("classes").append(
    createElement("button", { onclick }, key ? createElement("kbd", {}, key) : "", name),
  );
}

async function showImage(index) {
  currentIndex = Math.min(Math.max(index, 0), images.length - 1);
  const image = images[currentIndex];
  setNameInUrl(image.name);
  renderPage();
  URL.revokeObjectURL(getElement("image").src);
  getElement("image").hidden = true;
  try {
    getElement("image").src = URL.createObjectURL(
      await (await sendWithRetry(getNamedUrl("image", image.name))).blob(),
    );
  } catch (error) {
    if (!image.label) image.status = "unreadable";
    throw error;
  }
  await getElement("image").decode();
  getElement("image").hidden = false;
  displayedAtMs = performance.now();
}

/** Save `label` only if the file still holds `previousLabel`. Otherwise show what it holds. */
async function saveLabel(name, previousLabel, label) {
  try {
    applyListing(await requestJson("label", { name, previous_label: previousLabel, label }));
  } catch (error) {
    applyListing(await requestJson("images"));
    throw error;
  }
}

async function assignClass(label) {
  const { name, label: previousLabel } = images[currentIndex];
  await saveLabel(name, previousLabel, label);
  undoSteps.push({ name, previousLabel, label: images[currentIndex].label });
  const nextIndex = findNextUnfinished(images, currentIndex);
  if (label && nextIndex >= 0) await showImage(nextIndex);
}

async function undoChange() {
  if (!undoSteps.peek()) return;
  const { name, previousLabel, label } = undoSteps.pop();
  await saveLabel(name, label, previousLabel);
  await showImage(images.findIndex((image) => image.name === name));
}

function renderPage() {
  if (!images.length) return;
  renderProgress(images, currentIndex);
  classNames.forEach(
    (name, index) =>
      (getElement("classes").children[index].ariaPressed = name === images[currentIndex].label),
  );
  getElement("undo").ariaDisabled = !undoSteps.peek();
}

const shortcuts = {};
for (const [id, keys, action] of [
  ["undo", ["u", "Control+z"], undoChange],
  ["clear", ["Delete"], () => assignClass("")],
  ["previous", ["ArrowLeft"], () => showImage(currentIndex - 1)],
  ["skip", ["ArrowRight"], () => showImage(currentIndex + 1)],
]) {
  getElement(id).onclick = () => runAction(action);
  for (const key of keys) shortcuts[key] = getElement(id).onclick;
}
bindShortcuts(shortcuts);
getElement("images").onchange = ({ target }) => {
  const { selectedIndex } = target;
  target.blur();
  runAction(() => showImage(selectedIndex));
};
getElement("new-class").onsubmit = (event) => {
  event.preventDefault();
  const name = getElement("new-class-name").value.trim();
  event.target.reset();
  document.activeElement.blur();
  if (name) runAction(() => assignClass(name));
};

runAction(async () => {
  applyListing(await requestJson("images"));
  await showImage(findInitialIndex(images));
});
