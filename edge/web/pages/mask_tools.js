// Pixel operations of the mask editor. A bit mask has one byte a pixel, and a bit a channel.

export function decodeRuns({ width, height, values, lengths }) {
  const bitMask = new Uint8Array(width * height);
  let start = 0;
  lengths.forEach((length, runIndex) => {
    bitMask.fill(values[runIndex], start, start + length);
    start += length;
  });
  return bitMask;
}

export function encodeRuns(bitMask) {
  const values = [];
  const lengths = [];
  let start = 0;
  for (let index = 1; index <= bitMask.length; index++) {
    if (bitMask[index] === bitMask[start]) continue;
    values.push(bitMask[start]);
    lengths.push(index - start);
    start = index;
  }
  return { values, lengths };
}

/** Return a look-up table from a pixel's value to its value after painting or erasing `channel`. */
export function createPaintTable(bits, outlineChannel, channel, isErasing) {
  const symptomBits = bits.lesion | bits.other_symptom;
  return Uint8Array.from({ length: 32 }, (_, value) => {
    if (isErasing) {
      const erased = value & ~bits[channel] & ~(channel === "foliage" ? bits.subject_leaf : 0);
      return erased & bits[outlineChannel] ? erased : erased & ~symptomBits;
    }
    if (!(bits[channel] & symptomBits))
      return value | bits[channel] | (channel === "subject_leaf" ? bits.foliage : 0);
    return value & bits[outlineChannel] ? (value & ~symptomBits) | bits[channel] : value;
  });
}

// A selection is a rectangle of pixels, and a function that tells whether it contains (x, y).
function createSelection(points, margin, { width, height }, contains) {
  const xs = points.map(({ x }) => x);
  const ys = points.map(({ y }) => y);
  return {
    left: Math.max(Math.floor(Math.min(...xs) - margin), 0),
    top: Math.max(Math.floor(Math.min(...ys) - margin), 0),
    right: Math.min(Math.ceil(Math.max(...xs) + margin), width),
    bottom: Math.min(Math.ceil(Math.max(...ys) + margin), height),
    contains,
  };
}

/** Select the pixels whose centres lie within `radius` of the segment from `start` to `end`. */
export function selectStroke(start, end, radius, size) {
  const dx = end.x - start.x;
  const dy = end.y - start.y;
  const squaredLength = dx * dx + dy * dy || 1;
  return createSelection([start, end], radius, size, (x, y) => {
    const offsetX = x + 0.5 - start.x;
    const offsetY = y + 0.5 - start.y;
    const fraction = Math.min(Math.max((offsetX * dx + offsetY * dy) / squaredLength, 0), 1);
    return (offsetX - fraction * dx) ** 2 + (offsetY - fraction * dy) ** 2 <= radius * radius;
  });
}

export function selectPolygon(vertices, size) {
  const context = new OffscreenCanvas(size.width, size.height).getContext("2d", {
    willReadFrequently: true,
  });
  for (const { x, y } of vertices) context.lineTo(x, y);
  context.fill();
  const { data } = context.getImageData(0, 0, size.width, size.height);
  return createSelection(vertices, 1, size, (x, y) => data[4 * (y * size.width + x) + 3] > 127);
}

/** Select the pixels of `image` (ImageData) whose colour is within `tolerance` of that at `seed`. */
export function selectColour(image, seed, tolerance, isContiguous) {
  const { width, height } = image;
  const seedX = Math.floor(seed.x);
  const seedY = Math.floor(seed.y);
  if (seedX < 0 || seedY < 0 || seedX >= width || seedY >= height)
    return createSelection([seed], -1, image, () => false);
  let selected = filterMajority(
    matchColour(image, getMeanColour(image, seedX, seedY), tolerance),
    width,
  );
  if (isContiguous) selected = fillConnected(selected, width, seedY * width + seedX);
  return {
    left: 0,
    top: 0,
    right: width,
    bottom: height,
    contains: (x, y) => selected[y * width + x],
  };
}

/** Map the selected pixels of `bitMask` through `paintTable`. Return how many changed. */
export function paintSelection(bitMask, width, { left, top, right, bottom, contains }, paintTable) {
  let changedCount = 0;
  for (let y = top; y < bottom; y++) {
    for (let x = left; x < right; x++) {
      const index = y * width + x;
      const value = paintTable[bitMask[index]];
      if (value === bitMask[index] || !contains(x, y)) continue;
      bitMask[index] = value;
      changedCount++;
    }
  }
  return changedCount;
}

function getMeanColour({ data, width, height }, centreX, centreY) {
  const clampCoordinate = (value, length) => Math.min(Math.max(value, 0), length - 1);
  return [0, 1, 2].map((component) => {
    let sum = 0;
    for (const dy of [-1, 0, 1]) {
      for (const dx of [-1, 0, 1])
        sum +=
          data[
            4 *
              (clampCoordinate(centreY + dy, height) * width +
                clampCoordinate(centreX + dx, width)) +
              component
          ];
    }
    return sum / 9;
  });
}

// Brightness counts for half, because shading changes it across one lesion.
function matchColour({ data }, [red, green, blue], tolerance) {
  const matches = new Uint8Array(data.length / 4);
  for (let index = 0; index < matches.length; index++) {
    const deltaRed = data[4 * index] - red;
    const deltaBlue = data[4 * index + 2] - blue;
    const deltaLuma = 0.299 * deltaRed + 0.587 * (data[4 * index + 1] - green) + 0.114 * deltaBlue;
    const squaredDistance =
      (0.5 * deltaLuma) ** 2 + (deltaRed - deltaLuma) ** 2 + (0.6 * (deltaBlue - deltaLuma)) ** 2;
    matches[index] = squaredDistance <= tolerance * tolerance;
  }
  return matches;
}

// Removes the single pixels and pinholes that sensor noise leaves.
function filterMajority(matches, width) {
  const filtered = matches.slice();
  for (let index = width + 1; index < matches.length - width - 1; index++) {
    let count = 0;
    for (let row = index - width; row <= index + width; row += width)
      count += matches[row - 1] + matches[row] + matches[row + 1];
    if (count < 3) filtered[index] = 0;
    if (count > 5) filtered[index] = 1;
  }
  return filtered;
}

function fillConnected(matches, width, seedIndex) {
  const connected = new Uint8Array(matches.length);
  const pending = [seedIndex];
  const visitPixel = (index) => {
    if (!matches[index] || connected[index]) return;
    connected[index] = 1;
    pending.push(index);
  };
  visitPixel(seedIndex);
  while (pending.length) {
    const index = pending.pop();
    if (index % width > 0) visitPixel(index - 1);
    if (index % width < width - 1) visitPixel(index + 1);
    visitPixel(index - width);
    visitPixel(index + width);
  }
  return connected;
}
