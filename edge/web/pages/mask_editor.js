// Turns pointer and keyboard input into changes of a bit mask.

import {
  createPaintTable,
  paintSelection,
  selectColour,
  selectPolygon,
  selectStroke,
} from "./mask_tools.js";
import { MaskView } from "./mask_view.js";

const CLOSING_DISTANCE_PX = 10; // on the screen, from a polygon's first vertex
const CURSOR_STEP_PX = 8;
const TOLERANCE_DOUBLING_PX = 80; // of dragging to the right with a colour tool

export class MaskEditor {
  tool = "brush";
  channel = "lesion";
  isErasing = false;
  isEnabled = false;
  brushDiameterPx = 24; // on the screen, so zooming in gives a finer brush
  tolerance = 20;
  label = null; // { bitMask, bits, outlineChannel, showsFoliage, captions }
  cursor = null;
  vertices = [];
  stroke = null;
  pointers = new Map();

  /** `onEdit(changedCount, wasErasing)` is called after each stroke, polygon or colour selection. */
  constructor(canvas, onEdit) {
    this.onEdit = onEdit;
    this.view = new MaskView(canvas, (context) => this.drawTool(context));
    canvas.onpointerdown = (event) => this.handlePointerDown(event);
    canvas.onpointermove = (event) => this.handlePointerMove(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.handlePointerUp(event);
    canvas.onpointerleave = () => this.setCursor(null);
    canvas.ondblclick = () => this.closePolygon();
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
  }

  setLabel(label) {
    this.label = label;
    this.stroke = null;
    this.cancelPolygon();
    if (label) this.view.renderMasks(label);
  }

  setCursor(point) {
    this.cursor = point;
    this.view.requestDraw();
  }

  /** Move the cursor by steps of the keyboard, painting if a stroke is in progress. */
  moveCursor(stepsX, stepsY) {
    if (!this.label) return;
    const { x, y } = this.cursor ?? this.view.getCentre();
    const step = CURSOR_STEP_PX / this.view.scale;
    const clampCoordinate = (value, length) => Math.min(Math.max(value, 0), length - 0.5);
    const { width, height } = this.view.image;
    this.setCursor({
      x: clampCoordinate(x + stepsX * step, width),
      y: clampCoordinate(y + stepsY * step, height),
    });
    this.view.scrollIntoView(this.cursor);
    this.extendStroke(this.cursor);
  }

  zoomBy(factor) {
    if (this.label) this.view.zoomBy(factor, this.cursor ?? this.view.getCentre());
  }

  /** Start to use the tool at the cursor. `releaseTool` completes it. */
  pressTool(isErasing = this.isErasing) {
    if (!this.label || !this.isEnabled || this.stroke || this.tool === "pan") return;
    this.cursor ??= this.view.getCentre();
    const previousMask = this.label.bitMask.slice();
    this.stroke = {
      isErasing,
      previousMask,
      firstPoint: this.cursor,
      lastPoint: this.cursor,
      changedCount: 0,
    };
    this.extendStroke(this.cursor);
  }

  extendStroke(point) {
    if (!this.stroke) return;
    if (this.tool === "brush") {
      const radius = Math.max(this.brushDiameterPx / 2 / this.view.scale, 0.75);
      const selection = selectStroke(this.stroke.lastPoint, point, radius, this.view.image);
      this.stroke.changedCount += this.applySelection(selection, this.stroke.isErasing);
    } else if (this.tool === "grow" || this.tool === "similar") {
      this.previewColourSelection(point);
    }
    this.stroke.lastPoint = point;
  }

  /** Select by the colour at the stroke's start, with a tolerance that dragging to `point` scales. */
  previewColourSelection(point) {
    const { stroke } = this;
    const dragPx = (point.x - stroke.firstPoint.x) * this.view.scale;
    const tolerance = Math.round(this.tolerance * 2 ** (dragPx / TOLERANCE_DOUBLING_PX));
    if (tolerance === stroke.tolerance) return;
    const hadChanges = stroke.changedCount > 0;
    this.label.bitMask.set(stroke.previousMask);
    const selection = selectColour(
      this.view.getImagePixels(),
      stroke.firstPoint,
      tolerance,
      this.tool === "grow",
    );
    stroke.tolerance = tolerance;
    stroke.changedCount = this.applySelection(selection, stroke.isErasing);
    if (hadChanges && !stroke.changedCount) this.view.renderMasks(this.label);
  }

  releaseTool() {
    if (!this.stroke) return;
    const { isErasing, lastPoint, changedCount } = this.stroke;
    this.stroke = null;
    if (this.tool === "polygon") this.addVertex(lastPoint, isErasing);
    else this.onEdit(changedCount, isErasing);
  }

  cancelStroke() {
    if (!this.stroke) return;
    this.label.bitMask.set(this.stroke.previousMask);
    this.stroke = null;
    this.view.renderMasks(this.label);
  }

  addVertex(point, isErasing) {
    const [firstVertex] = this.vertices;
    const distancePx = firstVertex
      ? Math.hypot(point.x - firstVertex.x, point.y - firstVertex.y) * this.view.scale
      : Infinity;
    if (this.vertices.length >= 3 && distancePx <= CLOSING_DISTANCE_PX) return this.closePolygon();
    this.vertices.push({ ...point, isErasing });
    this.view.requestDraw();
  }

  removeVertex() {
    this.vertices.pop();
    this.view.requestDraw();
  }

  closePolygon() {
    const { vertices } = this;
    this.cancelPolygon();
    if (vertices.length < 3 || !this.isEnabled) return;
    const { isErasing } = vertices[0];
    this.onEdit(
      this.applySelection(selectPolygon(vertices, this.view.image), isErasing),
      isErasing,
    );
  }

  cancelPolygon() {
    this.vertices = [];
    this.view.requestDraw();
  }

  /** Erase the current channel everywhere. */
  clearChannel() {
    if (!this.label || !this.isEnabled) return;
    const { width, height } = this.view.image;
    this.onEdit(
      this.applySelection(
        { left: 0, top: 0, right: width, bottom: height, contains: () => true },
        true,
      ),
      true,
    );
  }

  applySelection(selection, isErasing) {
    const { bitMask, bits, outlineChannel } = this.label;
    const paintTable = createPaintTable(bits, outlineChannel, this.channel, isErasing);
    const changedCount = paintSelection(bitMask, this.view.image.width, selection, paintTable);
    if (changedCount) this.view.renderMasks(this.label, selection);
    return changedCount;
  }

  handlePointerDown(event) {
    if (!this.label) return;
    event.preventDefault();
    this.view.canvas.focus({ preventScroll: true });
    this.view.canvas.setPointerCapture(event.pointerId);
    const isPanning = this.tool === "pan" || event.button === 1;
    this.pointers.set(event.pointerId, {
      clientX: event.clientX,
      clientY: event.clientY,
      isPanning,
    });
    if (this.pointers.size > 1) return this.cancelStroke(); // the first finger of a pinch paints nothing
    this.setCursor(this.view.toImagePoint(event));
    if (!isPanning) this.pressTool(this.isErasing || event.button === 2);
  }

  handlePointerMove(event) {
    if (!this.label) return;
    const pointer = this.pointers.get(event.pointerId);
    const otherPointer = [...this.pointers.values()].find((candidate) => candidate !== pointer);
    if (pointer && otherPointer) {
      const getDistance = (point) =>
        Math.hypot(point.clientX - otherPointer.clientX, point.clientY - otherPointer.clientY) || 1;
      const midpoint = {
        clientX: (pointer.clientX + otherPointer.clientX) / 2,
        clientY: (pointer.clientY + otherPointer.clientY) / 2,
      };
      this.view.zoomBy(getDistance(event) / getDistance(pointer), this.view.toImagePoint(midpoint));
    }
    if (pointer && (otherPointer || pointer.isPanning)) {
      const pointerCount = this.pointers.size;
      this.view.panBy(
        (event.clientX - pointer.clientX) / pointerCount,
        (event.clientY - pointer.clientY) / pointerCount,
      );
    }
    if (pointer) Object.assign(pointer, { clientX: event.clientX, clientY: event.clientY });
    this.setCursor(this.view.toImagePoint(event));
    this.extendStroke(this.cursor);
  }

  handlePointerUp(event) {
    this.pointers.delete(event.pointerId);
    if (event.type === "pointercancel") this.cancelStroke();
    else this.releaseTool();
  }

  handleWheel(event) {
    if (!this.label) return;
    event.preventDefault();
    const deltaPx = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30);
    // A touchpad's pinch arrives as small wheel steps with Control held.
    const factor = Math.exp(
      -Math.min(Math.max(deltaPx * (event.ctrlKey ? 5 : 1), -200), 200) / 400,
    );
    this.view.zoomBy(factor, this.view.toImagePoint(event));
  }

  drawTool(context) {
    const screenPixelSize = 1 / this.view.scale;
    const path = new Path2D();
    if (this.vertices.length) {
      for (const { x, y } of [...this.vertices, this.cursor ?? this.vertices.at(-1)])
        path.lineTo(x, y);
      for (const { x, y } of this.vertices)
        path.rect(
          x - 3 * screenPixelSize,
          y - 3 * screenPixelSize,
          6 * screenPixelSize,
          6 * screenPixelSize,
        );
    }
    if (this.cursor && this.tool !== "pan") {
      const radius = (this.tool === "brush" ? this.brushDiameterPx / 2 : 3) * screenPixelSize;
      path.moveTo(this.cursor.x + radius, this.cursor.y);
      path.arc(this.cursor.x, this.cursor.y, radius, 0, 2 * Math.PI);
    }
    for (const [strokeStyle, widthPx] of [
      ["#000", 3],
      ["#fff", 1.5],
    ]) {
      Object.assign(context, { strokeStyle, lineWidth: widthPx * screenPixelSize });
      context.stroke(path);
    }
    if (this.view.showsMasks) this.drawCaptions(context, screenPixelSize);
  }

  drawCaptions(context, screenPixelSize) {
    for (const { x, y, text } of this.label?.captions ?? []) {
      context.save();
      context.translate(x, y);
      context.scale(screenPixelSize, screenPixelSize);
      Object.assign(context, {
        font: "600 14px system-ui",
        strokeStyle: "#000",
        fillStyle: "#fff",
        lineWidth: 4,
        lineJoin: "round",
      });
      context.strokeText(text, 2, 14);
      context.fillText(text, 2, 14);
      context.restore();
    }
  }
}
