// Draws an image with its masks, at any zoom. All points are in image pixels unless named otherwise.

const MAX_SCALE = 40;
const RGBA = {
  edge: [0, 255, 255, 255],
  outside: [0, 0, 0, 90],
  foliage: [0, 200, 255, 60],
  lesion: [255, 0, 255, 130],
  other_symptom: [255, 130, 0, 150],
  ignore: [255, 255, 255, 170],
  clear: [0, 0, 0, 0],
};
// ImageData as 32-bit words, in this machine's byte order.
const COLOURS = Object.fromEntries(
  Object.entries(RGBA).map(([name, rgba]) => [
    name,
    new Uint32Array(Uint8Array.from(rgba).buffer)[0],
  ]),
);

export class MaskView {
  scale = 1;
  offset = { x: 0, y: 0 }; // of the image's corner in the canvas, in CSS pixels
  isZoomed = false;
  showsMasks = true;
  image = null;

  /** `drawTool(context)` draws the cursor over the image, in image coordinates. */
  constructor(canvas, drawTool) {
    this.canvas = canvas;
    this.drawTool = drawTool;
    new ResizeObserver(() => (this.isZoomed ? this.requestDraw() : this.fitImage())).observe(
      canvas,
    );
  }

  /** Show `image`, an ImageBitmap, or nothing if it is null. */
  setImage(image) {
    this.image?.close();
    this.image = image;
    this.pixels = null;
    if (image) {
      this.overlay = new OffscreenCanvas(image.width, image.height);
      this.overlayPixels = new ImageData(image.width, image.height);
    }
    this.fitImage();
  }

  getImagePixels() {
    if (!this.pixels) {
      const context = new OffscreenCanvas(this.image.width, this.image.height).getContext("2d");
      context.drawImage(this.image, 0, 0);
      this.pixels = context.getImageData(0, 0, this.image.width, this.image.height);
    }
    return this.pixels;
  }

  getFitScale() {
    return Math.min(
      this.canvas.clientWidth / this.image.width,
      this.canvas.clientHeight / this.image.height,
    );
  }

  fitImage() {
    this.isZoomed = false;
    if (this.image) {
      this.scale = this.getFitScale();
      this.panBy(0, 0);
    }
    this.requestDraw();
  }

  toImagePoint({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return {
      x: (clientX - left - this.offset.x) / this.scale,
      y: (clientY - top - this.offset.y) / this.scale,
    };
  }

  getCentre() {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return this.toImagePoint({ clientX: left + width / 2, clientY: top + height / 2 });
  }

  /** Zoom so that `anchor` stays where it is on the screen. */
  zoomBy(factor, anchor) {
    const previousScale = this.scale;
    this.scale = Math.max(Math.min(previousScale * factor, MAX_SCALE), this.getFitScale());
    this.isZoomed = this.scale > this.getFitScale();
    this.panBy(anchor.x * (previousScale - this.scale), anchor.y * (previousScale - this.scale));
  }

  /** Move the image by CSS pixels. It is centred along an axis on which it fits. */
  panBy(dx, dy) {
    const clampOffset = (offset, freeSpace) =>
      freeSpace >= 0 ? freeSpace / 2 : Math.min(Math.max(offset, freeSpace), 0);
    this.offset = {
      x: clampOffset(this.offset.x + dx, this.canvas.clientWidth - this.scale * this.image.width),
      y: clampOffset(this.offset.y + dy, this.canvas.clientHeight - this.scale * this.image.height),
    };
    this.requestDraw();
  }

  scrollIntoView({ x, y }) {
    const getOvershoot = (position, length) =>
      position - Math.min(Math.max(position, 0.1 * length), 0.9 * length);
    this.panBy(
      -getOvershoot(this.offset.x + x * this.scale, this.canvas.clientWidth),
      -getOvershoot(this.offset.y + y * this.scale, this.canvas.clientHeight),
    );
  }

  /** Recolour the overlay inside `bounds`, by default everywhere. */
  renderMasks({ bitMask, bits, outlineChannel, showsFoliage }, bounds) {
    const { width, height } = this.image;
    const outlineBit = bits[outlineChannel];
    const palette = Uint32Array.from({ length: 32 }, (_, value) => {
      const channel = ["ignore", "lesion", "other_symptom"].find((name) => value & bits[name]);
      if (channel) return COLOURS[channel];
      if (value & outlineBit) return COLOURS.clear;
      return showsFoliage && value & bits.foliage ? COLOURS.foliage : COLOURS.outside;
    });
    const edgeWidth = Math.ceil(Math.max(width, height) / 800);
    const left = Math.max((bounds?.left ?? 0) - edgeWidth, 0);
    const top = Math.max((bounds?.top ?? 0) - edgeWidth, 0);
    const right = Math.min((bounds?.right ?? width) + edgeWidth, width);
    const bottom = Math.min((bounds?.bottom ?? height) + edgeWidth, height);
    const words = new Uint32Array(this.overlayPixels.data.buffer);
    for (let y = top; y < bottom; y++) {
      const row = y * width;
      const rowAbove = Math.max(y - edgeWidth, 0) * width;
      const rowBelow = Math.min(y + edgeWidth, height - 1) * width;
      for (let x = left; x < right; x++) {
        const value = bitMask[row + x];
        const neighbourBits =
          bitMask[rowAbove + x] &
          bitMask[rowBelow + x] &
          bitMask[row + Math.max(x - edgeWidth, 0)] &
          bitMask[row + Math.min(x + edgeWidth, width - 1)];
        words[row + x] = value & ~neighbourBits & outlineBit ? COLOURS.edge : palette[value];
      }
    }
    this.overlay
      .getContext("2d")
      .putImageData(this.overlayPixels, 0, 0, left, top, right - left, bottom - top);
    this.requestDraw();
  }

  requestDraw() {
    this.frameRequest ||= requestAnimationFrame(() => {
      this.frameRequest = null;
      this.drawCanvas();
    });
  }

  drawCanvas() {
    const { canvas, scale, offset } = this;
    const pixelRatio = window.devicePixelRatio;
    const width = Math.round(canvas.clientWidth * pixelRatio);
    const height = Math.round(canvas.clientHeight * pixelRatio);
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    const context = canvas.getContext("2d");
    context.resetTransform();
    context.clearRect(0, 0, width, height);
    if (!this.image) return;
    context.setTransform(
      pixelRatio * scale,
      0,
      0,
      pixelRatio * scale,
      pixelRatio * offset.x,
      pixelRatio * offset.y,
    );
    context.imageSmoothingEnabled = true;
    context.drawImage(this.image, 0, 0);
    context.imageSmoothingEnabled = scale < 3;
    if (this.showsMasks) context.drawImage(this.overlay, 0, 0);
    this.drawTool(context);
  }
}
