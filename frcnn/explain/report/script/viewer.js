// The dialog that shows a crop's whole image, and that steps through the other crops of its gallery.

const KEY_MOVE = 80; // Shift and an arrow key move the picture by this many pixels of the screen.
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class Viewer {
  dialog = byId("viewer");
  stage = byId("stage");
  zoom = new Zoom(this.stage);

  constructor() {
    const actions = {
      previous: () => this.show(this.position - 1),
      next: () => this.show(this.position + 1),
      "zoom-in": () => this.zoom.by(ZOOM_FACTOR),
      "zoom-out": () => this.zoom.by(1 / ZOOM_FACTOR),
      "zoom-object": () => this.zoom.toFocus(),
      "zoom-whole": () => this.zoom.toWholeImage(),
      close: () => this.dialog.close(),
    };
    for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
    this.dialog.addEventListener("click", (event) => {
      const isOnBackdrop = event.target === this.dialog;
      if (isOnBackdrop) this.dialog.close();
    });
    // A button loses the focus when it is disabled, so keys must be heard outside the dialog too.
    document.addEventListener("keydown", (event) => this.dialog.open && this.pressKey(event));
  }

  open(gallery, position) {
    this.gallery = gallery;
    this.zoom.factor = 1;
    this.dialog.showModal();
    this.show(position);
  }

  show(position) {
    const subject = this.gallery.subjectAt(position);
    const count = this.gallery.rows.length;
    this.position = position;
    byId("position").textContent = `${position + 1} of ${count}`;
    byId("previous").disabled = position === 0;
    byId("next").disabled = position === count - 1;

    for (const id of ["viewer-caption", "viewer-marks", "stage"]) byId(id).replaceChildren();
    writeCaption(byId("viewer-caption"), subject);
    if (subject.suspect) addMarkButtons(byId("viewer-marks"), subject.suspect);
    byId("file").textContent = subject.image.name;
    byId("key-threshold").textContent = subject.threshold.toFixed(3);
    byId("key-other").hidden = !subject.context.other;
    byId("key-marks").hidden = !subject.suspect;
    byId("key-ignored").hidden = !subject.image.labels.some((label) => label.isIgnored);
    this.zoom.show(drawWholeImage(this.stage, subject), subject.image.size, squareAround(subject));
  }

  /** Move the picture, or press the control that lists the key in its `data-keys`. */
  pressKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    const control = findAll("[data-keys]", this.dialog).find((each) => each.dataset.keys.split(" ").includes(key));
    if (event.shiftKey && event.key in DIRECTIONS) {
      const [right, down] = DIRECTIONS[event.key];
      this.zoom.move(KEY_MOVE * right, KEY_MOVE * down);
    } else if (control) {
      control.click();
    } else {
      return;
    }
    event.preventDefault();
  }
}

const viewer = new Viewer();
