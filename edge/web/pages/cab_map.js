// The coverage map. Points come from edge/web/coverage.py.

import { getElement, createElement } from "./common.js";

// In drawing order, so that disease shows where two sections spray the same row.
const COVERAGE = {
  n: { label: "not sprayed", colour: "#c8c8c8" },
  c: { label: "clean", colour: "#2e9e44" },
  b: { label: "base rate", colour: "#1565c0" },
  f: { label: "fault", colour: "#e65100" },
  d: { label: "disease", colour: "#8e0088" },
};
const WRAP_LENGTH_M = 100; // without GNSS, the track wraps like text
const LINE_SPACING_M = 6;
const MAX_STEP_M = 8; // a longer step is a gap in the fixes
const MIN_VIEW_M = 15;
const MARGIN_PX = 14;
const CAPTION_PX = 18;
const MAX_DRAWN_POINTS = 10000;

const boundaryLegendItem = createElement(
  "li",
  { hidden: true },
  createElement("i", { className: "line" }),
  "boundary",
);

/** Return the nozzles' path as steps that end at (x, y), in metres east and north. */
function computeSteps(track, antennaAheadM, hasFixes) {
  const stride = Math.ceil(track.length / MAX_DRAWN_POINTS);
  const steps = [];
  let previous = null;
  for (let index = (track.length - 1) % stride; index < track.length; index += stride) {
    const [distanceM, eastM, northM, codes] = track[index];
    if (hasFixes && eastM === null) continue;
    const x = hasFixes ? eastM : distanceM % WRAP_LENGTH_M;
    const y = hasFixes ? northM : -LINE_SPACING_M * Math.floor(distanceM / WRAP_LENGTH_M);
    const lengthM = previous && Math.hypot(x - previous.x, y - previous.y);
    if (lengthM && lengthM < MAX_STEP_M * stride && (hasFixes || y === previous.y)) {
      const forwardX = (x - previous.x) / lengthM;
      const forwardY = (y - previous.y) / lengthM;
      const shiftM = hasFixes ? antennaAheadM : 0;
      steps.push({
        x: x - shiftM * forwardX,
        y: y - shiftM * forwardY,
        forwardX,
        forwardY,
        lengthM,
        codes,
      });
    }
    previous = { x, y };
  }
  return steps;
}

/** Set `context` to draw in metres, with `points` in view. Return pixels per metre. */
function fitView(context, points, width, height) {
  const bounds = { left: Infinity, right: -Infinity, bottom: Infinity, top: -Infinity };
  for (const { x, y } of points) {
    bounds.left = Math.min(bounds.left, x);
    bounds.right = Math.max(bounds.right, x);
    bounds.bottom = Math.min(bounds.bottom, y);
    bounds.top = Math.max(bounds.top, y);
  }
  const scale = Math.min(
    (width - 2 * MARGIN_PX) / Math.max(bounds.right - bounds.left, MIN_VIEW_M),
    (height - 2 * MARGIN_PX) / Math.max(bounds.top - bounds.bottom, MIN_VIEW_M / 2),
  );
  context.translate(width / 2, height / 2);
  context.scale(scale, -scale);
  context.translate(-(bounds.left + bounds.right) / 2, -(bounds.bottom + bounds.top) / 2);
  return scale;
}

function drawCoverage(context, steps, sections, scale) {
  const pathsBySection = sections.map(
    () => new Map(Object.keys(COVERAGE).map((code) => [code, new Path2D()])),
  );
  for (const { x, y, forwardX, forwardY, lengthM, codes } of steps) {
    sections.forEach(({ offset_m: offsetM }, index) => {
      const endX = x + offsetM * forwardY;
      const endY = y - offsetM * forwardX;
      const path = pathsBySection[index].get(codes[index] ?? "n");
      path.moveTo(endX - 1.1 * lengthM * forwardX, endY - 1.1 * lengthM * forwardY);
      path.lineTo(endX, endY);
    });
  }
  for (const [code, { colour }] of Object.entries(COVERAGE)) {
    context.strokeStyle = colour;
    for (const [index, { width_m: widthM }] of sections.entries()) {
      context.lineWidth = Math.max(widthM, 3 / scale);
      context.stroke(pathsBySection[index].get(code));
    }
  }
}

export function renderMap(track, outlines, machine, isConfirmed) {
  const canvas = getElement("track");
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const hasFixes = outlines.length > 0 || track.some(([, eastM]) => eastM !== null);
  const vertices = outlines.flat().map(([x, y]) => ({ x, y }));
  boundaryLegendItem.hidden = !outlines.length;
  const steps = track.length ? computeSteps(track, machine.antenna_ahead_m, hasFixes) : [];
  if (!steps.length && !vertices.length) return;
  const caption = [
    `${Math.round(track.at(-1)?.[0] ?? 0)} m`,
    hasFixes ? "north is up" : "by distance",
  ];
  if (!isConfirmed) caption.push("as commanded");
  context.font = "600 13px system-ui, sans-serif";
  context.fillText(caption.join(", "), 6, height - 4);
  // With outlines, only the current position extends the view, so the drive to the field does not.
  const visiblePoints = vertices.length ? [...vertices, ...steps.slice(-1)] : steps;
  const scale = fitView(context, visiblePoints, width, height - CAPTION_PX);
  drawCoverage(context, steps, machine.sections, scale);
  context.strokeStyle = "#000";
  context.lineWidth = 2 / scale;
  for (const outline of outlines) {
    context.beginPath();
    for (const [x, y] of outline) context.lineTo(x, y);
    context.stroke();
  }
  for (const { x, y } of steps.slice(-1)) {
    context.beginPath();
    context.arc(x, y, 7 / scale, 0, 2 * Math.PI);
    context.stroke();
  }
}

for (const { label, colour } of Object.values(COVERAGE).reverse()) {
  const swatch = createElement("i");
  swatch.style.background = colour;
  getElement("legend").append(createElement("li", {}, swatch, label));
}
getElement("legend").append(boundaryLegendItem);
