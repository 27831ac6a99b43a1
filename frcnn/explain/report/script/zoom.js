// Zooms and moves the viewer's picture.

const MAX_ZOOM = 64;
const ZOOM_FACTOR = 1.6;
const FILLED_SHARE = 0.92; // The whole image leaves a margin, for the names of objects at its edges.
const NAME_HEIGHT = 13; // in pixels of the screen

class Zoom {
  factor = 1;

  constructor(stage) {
    this.stage = stage;
    stage.addEventListener("pointerdown", (event) => this.startDrag(event));
    stage.addEventListener("wheel", (event) => this.turnWheel(event), { passive: false });
    window.addEventListener("resize", () => stage.clientWidth && this.apply());
  }

  /** Show a new picture at the present zoom, centred on the square `focus`. */
  show(svg, imageSize, focus) {
    Object.assign(this, { svg, imageSize, focus, fontSize: null });
    this.centreOnFocus();
  }

  /** The number of screen pixels for one pixel of the image. */
  get scale() {
    const [width, height] = this.imageSize;
    const whole = Math.min(this.stage.clientWidth / width, this.stage.clientHeight / height);
    return this.factor * FILLED_SHARE * whole;
  }

  /** Zoom in, or zoom out if `multiplier` is under 1. */
  by(multiplier) {
    this.factor = clamp(this.factor * multiplier, 1, MAX_ZOOM);
    this.apply();
  }

  toWholeImage() {
    this.factor = 1;
    this.centreOnFocus();
  }

  toFocus() {
    const room = Math.min(this.stage.clientWidth, this.stage.clientHeight);
    this.by((FILLED_SHARE * room) / (this.focus.side * this.scale));
    this.centreOnFocus();
  }

  /** Move the view to the right and down by these numbers of screen pixels. */
  move(right, down) {
    this.centre = [this.view.centre[0] + right / this.scale, this.view.centre[1] + down / this.scale];
    this.apply();
  }

  centreOnFocus() {
    const { x, y, side } = this.focus;
    this.centre = [x + side / 2, y + side / 2];
    this.apply();
  }

  /** The visible part of the image. It is as near to the wanted centre as the image's edges allow. */
  get view() {
    const size = [this.stage.clientWidth / this.scale, this.stage.clientHeight / this.scale];
    const centre = this.imageSize.map((length, axis) => {
      const margin = Math.min(FILLED_SHARE * size[axis], length) / 2;
      return clamp(this.centre[axis], margin, length - margin);
    });
    return { centre, size };
  }

  apply() {
    const { centre, size } = this.view;
    const corner = centre.map((middle, axis) => middle - size[axis] / 2);
    this.svg.setAttribute("viewBox", [...corner, ...size].join(" "));
    const fontSize = NAME_HEIGHT / this.scale;
    if (fontSize !== this.fontSize) hideOverlappingNames(this.svg, fontSize);
    this.fontSize = fontSize;
    this.svg.style.fontSize = `${fontSize}px`;
  }

  startDrag(start) {
    let last = start;
    this.stage.setPointerCapture(start.pointerId);
    this.stage.onpointermove = (event) => {
      this.move(last.clientX - event.clientX, last.clientY - event.clientY);
      last = event;
    };
    this.stage.onlostpointercapture = () => (this.stage.onpointermove = null);
  }

  /** Zoom so that the point under the mouse stays where it is. */
  turnWheel(event) {
    event.preventDefault();
    const { left, top, width, height } = this.stage.getBoundingClientRect();
    const offset = [event.clientX - left - width / 2, event.clientY - top - height / 2];
    const pointed = this.view.centre.map((middle, axis) => middle + offset[axis] / this.scale);
    this.by(ZOOM_FACTOR ** clamp(-event.deltaY / 200, -1, 1));
    this.centre = pointed.map((position, axis) => position - offset[axis] / this.scale);
    this.apply();
  }
}
