import { getElement, sendRequest } from "./common.js";

const CLOCK_SAMPLE_COUNT = 10;
const HEARTBEAT_INTERVAL_MS = 2000;

/** Estimate the offset of the server's clock from the fastest of several round trips. */
async function synchronizeClock() {
  let bestSample = { roundTripMs: Infinity };
  for (let sampleIndex = 0; sampleIndex < CLOCK_SAMPLE_COUNT; sampleIndex++) {
    const sentMs = performance.now();
    const clock = await (await sendRequest("clock")).json();
    const roundTripMs = performance.now() - sentMs;
    const offsetS = clock.now_s - (sentMs + roundTripMs / 2) / 1000;
    if (roundTripMs < bestSample.roundTripMs) bestSample = { ...clock, roundTripMs, offsetS };
  }
  return bestSample;
}

const { offsetS, slot_s: slotS, pattern } = await synchronizeClock();
let isRunning = true;

function renderFrame() {
  const slot = Math.floor((performance.now() / 1000 + offsetS) / slotS);
  document.body.style.background = pattern[slot % pattern.length] ? "#fff" : "#000";
  if (isRunning) requestAnimationFrame(renderFrame);
}

function stopFlashing() {
  isRunning = false;
  getElement("error").textContent = "Finished.";
}

setInterval(
  () => sendRequest("clock", null, HEARTBEAT_INTERVAL_MS).catch(stopFlashing),
  HEARTBEAT_INTERVAL_MS,
);
renderFrame();
