// Shared by the labelling and review pages: requests, shortcuts, progress and the image list.

import { getElement, createElement, sendRequest, showError } from "./common.js";

const RETRY_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 120000;
const MIN_DISPLAY_MS = 300;
const STATUS_SYMBOLS = { new: "○", draft: "◐", done: "✓", set_aside: "–", unreadable: "!" };

/** Send a request, and retry it for as long as the server is unreachable. */
export async function sendWithRetry(path, body) {
  for (let attempt = 0; ; attempt++) {
    try {
      const response = await sendRequest(path, body, REQUEST_TIMEOUT_MS);
      if (attempt) showError(null);
      return response;
    } catch (error) {
      if (error.status !== 0) throw error;
      showError(
        `${error.message} Run the same command again with --port ${location.port}, and keep this tab open: ` +
          "it continues by itself, and saves any change that is waiting.",
      );
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
    }
  }
}

export const requestJson = async (path, body) => (await sendWithRetry(path, body)).json();

export const getNamedUrl = (path, name) => `${path}?${new URLSearchParams({ name })}`;

/** Return the name in the URL, which is how a reload returns to the same image. */
export const getNameFromUrl = () => new URLSearchParams(location.hash.slice(1)).get("name");

export function setNameInUrl(name) {
  history.replaceState(null, "", `#${new URLSearchParams({ name })}`);
}

/** A stack that survives a reload of this tab. */
export class SessionStack {
  constructor(key) {
    this.key = key;
    this.items = JSON.parse(sessionStorage.getItem(key) ?? "[]");
  }

  peek() {
    return this.items.at(-1);
  }

  push(item) {
    this.items.push(item);
    sessionStorage.setItem(this.key, JSON.stringify(this.items));
  }

  pop() {
    const item = this.items.pop();
    sessionStorage.setItem(this.key, JSON.stringify(this.items));
    return item;
  }
}

/** Return whether `event` is the second half of a double click, which would hit the next image. */
export function isRepeatedClick(event, displayedAtMs) {
  return (
    event.detail > 1 || (event.detail === 1 && performance.now() - displayedAtMs < MIN_DISPLAY_MS)
  );
}

/** Bind `shortcuts`, such as `{ b: action, "Shift+ArrowUp": action, "Control+z": action }`. */
export function bindShortcuts(shortcuts) {
  document.addEventListener("keydown", (event) => {
    if (isHandledByControl(event)) return;
    const isCharacter = event.key.length === 1;
    const hasControl = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
    if (event.altKey && !isCharacter) return;
    const hasShift = event.shiftKey && (hasControl || !isCharacter);
    const key = isCharacter ? event.key.toLowerCase() : event.key;
    const action = shortcuts[`${hasControl ? "Control+" : ""}${hasShift ? "Shift+" : ""}${key}`];
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || /^(Arrow.*|[[\]+-])$/.test(event.key)) action(event);
  });
}

function isHandledByControl({ target, key }) {
  if (target.matches("select, input[type=text]")) return true;
  if (target.matches("input[type=range]")) return key.startsWith("Arrow");
  if (target.matches("input")) return key === " ";
  return target.matches("button, summary") && (key === "Enter" || key === " ");
}

export const isUnfinished = ({ status }) => status === "new" || status === "draft";

/** Return the index of the first unfinished image after `index`, wrapping around, or -1. */
export function findNextUnfinished(images, index) {
  const nextIndex = images.findIndex((image, other) => other > index && isUnfinished(image));
  return nextIndex >= 0 ? nextIndex : images.findIndex(isUnfinished);
}

/** Return the index of the image in the URL, or else of the first unfinished one. */
export function findInitialIndex(images) {
  const index = images.findIndex(({ name }) => name === getNameFromUrl());
  return index >= 0 ? index : Math.max(images.findIndex(isUnfinished), 0);
}

/** Fill the image list and the progress line. `images` have a `name` and a `status`. */
export function renderProgress(images, currentIndex) {
  const options = getElement("images").options;
  options.length = Math.min(options.length, images.length);
  images.forEach(({ name, status }, index) => {
    const text = `${STATUS_SYMBOLS[status]} ${index + 1} of ${images.length}: ${name}`;
    const option = options[index] ?? getElement("images").appendChild(createElement("option"));
    if (option.textContent !== text) option.textContent = text;
  });
  getElement("images").selectedIndex = currentIndex;
  const countStatus = (status) => images.filter((image) => image.status === status).length;
  const remainingCount = images.filter(isUnfinished).length;
  const parts = [`${countStatus("done")} labelled`];
  if (countStatus("set_aside")) parts.push(`${countStatus("set_aside")} set aside`);
  if (countStatus("unreadable")) parts.push(`${countStatus("unreadable")} unreadable`);
  getElement("progress").textContent =
    `${remainingCount ? `${remainingCount} left` : "All done"}: ${parts.join(", ")}`;
  getElement("progress").classList.toggle("complete", !remainingCount);
}
