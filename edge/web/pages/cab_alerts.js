// The alert list, the dialog with all alerts, and the enlarged photo.

import { getElement, createElement } from "./common.js";

const STATE_LABELS = { active: "NOW", cleared: "over", notice: "" };
const PHOTO_RETRY_MS = 500;
const MAX_PHOTO_ATTEMPTS = 4;
const rowsByKey = new Map(); // kept, so that a changing message does not reload its photo
let alerts = [];
let renderedSignature;

function createPhotoButton(photo) {
  const source = `photos/${photo}`;
  const image = createElement("img", { src: source, alt: "Enlarge the photo" });
  const button = createElement("button", { type: "button" }, image);
  let attemptCount = 1;
  // The daemon writes a photo a moment after it raises the alert.
  image.onerror = () => {
    if (attemptCount++ < MAX_PHOTO_ATTEMPTS) setTimeout(() => (image.src = source), PHOTO_RETRY_MS);
    else button.remove();
  };
  button.onclick = () => {
    getElement("large-photo").src = source;
    getElement("photo-dialog").showModal();
  };
  return button;
}

function createRow({ age_s: ageS, photo }) {
  // The time is the tablet's, since the machine's clock may not be set.
  const time = new Date(Date.now() - 1000 * ageS).toLocaleTimeString([], { timeStyle: "short" });
  const row = createElement("div", {}, createElement("p"), photo ? createPhotoButton(photo) : "");
  row.dataset.time = time;
  return row;
}

function updateRow(row, { state, message, advice, is_finding: isFinding }) {
  row.className = `alert ${state}${isFinding ? " finding" : ""}`;
  row.firstChild.replaceChildren(
    createElement("b", {}, `${row.dataset.time} ${STATE_LABELS[state]}`),
    ` ${message}. `,
    createElement("b", {}, state === "cleared" ? "" : advice),
  );
  return row;
}

/** Hide the inactive alerts that overflow the list, then reduce the font if it still overflows. */
export function fitAlerts() {
  const list = getElement("alerts");
  const isOverflowing = () => list.scrollHeight > list.clientHeight;
  list.classList.remove("dense");
  for (const row of list.children) row.hidden = false;
  for (const row of [...list.children].slice(1).reverse()) {
    if (isOverflowing() && !row.classList.contains("active")) row.hidden = true;
  }
  list.classList.toggle("dense", isOverflowing());
}

export function renderAlerts(currentAlerts) {
  alerts = currentAlerts;
  const signature = JSON.stringify(alerts, (key, value) => (key === "age_s" ? undefined : value));
  if (signature === renderedSignature) return;
  renderedSignature = signature;
  const previousRows = new Map(rowsByKey);
  rowsByKey.clear();
  for (const alert of alerts) {
    let key = `${alert.at_s} ${alert.photo}`;
    while (rowsByKey.has(key)) key += "+";
    rowsByKey.set(key, updateRow(previousRows.get(key) ?? createRow(alert), alert));
  }
  const rows = [...rowsByKey.values()];
  const list = getElement("alerts");
  if (
    rows.length !== list.children.length ||
    rows.some((row, index) => row !== list.children[index])
  ) {
    list.replaceChildren(...rows);
  }
  fitAlerts();
}

getElement("history").onclick = () => {
  getElement("all-alerts").replaceChildren(
    ...alerts.map((alert) => updateRow(createRow(alert), alert)),
  );
  getElement("history-dialog").showModal();
};
