// Shared by all pages. Users' text only ever becomes text nodes.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** A failed request. `status` is the HTTP status, or 0 if the server did not answer. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** GET `path`, or POST `body` to it as JSON. */
export async function sendRequest(path, body, timeoutMs = 30000) {
  const postOptions = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  let response;
  try {
    response = await fetch(path, {
      ...(body ? postOptions : {}),
      signal: AbortSignal.timeout(timeoutMs),
    });
  } catch {
    throw new RequestError(`edge does not answer at ${location.host}.`, 0);
  }
  if (!response.ok) throw new RequestError(await response.text(), response.status);
  return response;
}

/** Show `message` in the page's banner, or hide the banner if there is none. */
export function showError(message) {
  Object.assign(getElement("error"), { hidden: !message, textContent: message ?? "" });
}

let actionQueue = Promise.resolve();

/** Run `action` after all earlier ones, so that quick key presses keep their order. */
export function enqueueAction(action) {
  actionQueue = actionQueue.then(async () => {
    try {
      await action();
      showError(null);
    } catch (error) {
      showError(`Not done: ${error.message}`);
    }
  });
  return actionQueue;
}
