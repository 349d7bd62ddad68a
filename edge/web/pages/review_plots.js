// The timeline and the map of the review page.

export const REASON_COLOURS = {
  disease: "#8e0088",
  unsure: "#d9a400",
  clean: "#2e8b46",
  uniform: "#456",
  no_canopy: "#ccc",
  camera_fault: "#b00020",
  speed_lost: "#b00020",
};
const OTHER_REASON_COLOUR = "#999";
const MARK_STYLES = {
  disease: { symbol: "◆", colour: REASON_COLOURS.disease },
  doubt: { symbol: "?", colour: "#8a6800" },
  alert: { symbol: "!", colour: "#b00020" },
  flag: { symbol: "⚑", colour: "#0b57d0" },
  proposal: { symbol: "☆", colour: "#111" },
  added: { symbol: "★", colour: "#0a6b24" },
};
const MARK_ROW_PX = 18;
const IMAGE_ROW_PX = 5;
const MAP_MARGIN_PX = 14;

export const getReasonColour = (reason) => REASON_COLOURS[reason] ?? OTHER_REASON_COLOUR;

/** Clear `canvas`, and return a context in CSS pixels with its size. */
function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "600 12px system-ui";
  return { context, width, height };
}

/** Return the index of the last of the sorted `changes` at or before `atS`, or -1. */
function findChangeIndex(changes, atS) {
  let low = 0;
  let high = changes.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (changes[middle].atS <= atS) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Draw a row for each section from `startS` to `endS`: colour is the reason, height the rate. */
export function drawTimeline(canvas, drive, marks, { startS, endS }, cursorS) {
  const { context, width, height } = prepareCanvas(canvas);
  const convertTimeToX = (atS) => ((atS - startS) / (endS - startS)) * width;
  const rowHeight = (height - MARK_ROW_PX - IMAGE_ROW_PX) / drive.sections.length;
  drive.maxRate ??= drive.sections
    .flatMap(({ changes }) => changes)
    .reduce((max, change) => Math.max(max, change.rateLHa), 1);
  drive.sections.forEach(({ name, changes }, row) => {
    const bottom = MARK_ROW_PX + (row + 1) * rowHeight - 1;
    for (
      let index = Math.max(findChangeIndex(changes, startS), 0);
      changes[index]?.atS <= endS;
      index++
    ) {
      const { atS, reason, rateLHa } = changes[index];
      const barHeight = 2 + ((rowHeight - 4) * rateLHa) / drive.maxRate;
      const left = Math.floor(convertTimeToX(atS));
      context.fillStyle = getReasonColour(reason);
      context.fillRect(
        left,
        bottom - barHeight,
        Math.ceil(convertTimeToX(changes[index + 1]?.atS ?? drive.duration_s)) - left,
        barHeight,
      );
    }
    context.fillStyle = "#fffd";
    context.fillRect(0, bottom - rowHeight + 1, context.measureText(name).width + 6, 14);
    context.fillStyle = "#111";
    context.fillText(name, 3, bottom - rowHeight + 12);
  });
  for (const second of drive.image_seconds)
    context.fillRect(
      convertTimeToX(second),
      height - 3,
      convertTimeToX(second + 1) - convertTimeToX(second) + 0.5,
      3,
    );
  context.textAlign = "center";
  for (const { kind, at_s } of marks) {
    const { symbol, colour } = MARK_STYLES[kind];
    context.fillStyle = colour;
    if (startS <= at_s && at_s <= endS)
      context.fillText(symbol, convertTimeToX(at_s), MARK_ROW_PX - 5);
  }
  context.fillStyle = "#000";
  context.fillRect(convertTimeToX(cursorS) - 1, MARK_ROW_PX - 3, 2, height);
}

function createMapProjection({ clientWidth: width, clientHeight: height }, track) {
  const [[minEast, maxEast], [minNorth, maxNorth]] = ["eastM", "northM"].map((axis) => {
    const values = track.map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const scale = Math.min(
    (width - 2 * MAP_MARGIN_PX) / Math.max(maxEast - minEast, 1),
    (height - 2 * MAP_MARGIN_PX) / Math.max(maxNorth - minNorth, 1),
  );
  return (east, north) => [
    width / 2 + (east - (minEast + maxEast) / 2) * scale,
    height / 2 - (north - (minNorth + maxNorth) / 2) * scale,
  ];
}

/** Draw the track, coloured by the reason of the section with the highest rate. */
export function drawMap(canvas, { track, sections }, position) {
  const { context } = prepareCanvas(canvas);
  const projectPoint = createMapProjection(canvas, track);
  context.fillText("N ↑", 6, 16);
  for (const { atS, eastM, northM } of track) {
    const setPoints = sections.map(
      ({ changes }) => changes[findChangeIndex(changes, atS)] ?? { reason: null, rateLHa: 0 },
    );
    const [x, y] = projectPoint(eastM, northM);
    const highest = setPoints.reduce((best, other) =>
      other.rateLHa > best.rateLHa ? other : best,
    );
    context.fillStyle = getReasonColour(highest.reason);
    context.fillRect(x - 1.5, y - 1.5, 3, 3);
  }
  if (!position) return;
  context.arc(...projectPoint(position.east_m, position.north_m), 6, 0, 2 * Math.PI);
  context.lineWidth = 3;
  context.stroke();
}

/** Return the time of the track point nearest to (x, y) on the map. */
export function findTimeOnMap(canvas, track, x, y) {
  const projectPoint = createMapProjection(canvas, track);
  const distances = track.map(({ eastM, northM }) => {
    const [pointX, pointY] = projectPoint(eastM, northM);
    return Math.hypot(pointX - x, pointY - y);
  });
  return track[distances.indexOf(Math.min(...distances))].atS;
}
