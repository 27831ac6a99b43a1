// Draws a subject: the one error, suspect label or changed object that a crop is about.
//
// A subject has an `image`, a `title` and the `lines` of its caption. It has at least one of a `label`,
// a `detection` of this run and an `other` run's detection. These three names are also CSS classes.
// Its `context` has, under the same names, the image's detections that reach the score `threshold`.

const ROLES = ["label", "detection", "other"];
const MIN_CROP_SIDE = 40;
const CROP_MARGIN = 1.5;
const LETTER_WIDTH = 0.55; // as a share of the font's size

const isRotated = (object) => data.task === "rotated" && Boolean(object.outline);

/** Return a new SVG element that shows the image, with the image's own pixels as its coordinates. */
function drawImage(parent, image) {
  const [width, height] = image.size;
  const svg = addSvgElement(parent, "svg", { role: "img", "aria-label": image.name });
  addSvgElement(svg, "image", { href: image.url, width, height, preserveAspectRatio: "none" });
  return svg;
}

/** Draw a label or a detection: its rotated box, or else its upright box and any mask. Return the group. */
function drawObject(parent, object, classes) {
  const group = addSvgElement(parent, "g", { class: classes });
  if (!isRotated(object)) {
    const [x, y, right, bottom] = object.box;
    addSvgElement(group, "rect", { x, y, width: right - x, height: bottom - y });
  }
  if (object.outline?.length) {
    const path = object.outline.map((points) => `M${points.flat()}Z`).join("");
    addSvgElement(group, "path", { d: path, class: data.task });
  }
  return group;
}

/** Write the object's name into its group. Each role has its own place, so that names rarely collide. */
function drawName(group, object, role) {
  const [left, top, , bottom] = object.box;
  const corners = isRotated(object) ? object.outline[0] : [[left, top], [left, bottom]];
  const fromTheTop = [...corners].sort((a, b) => a[1] - b[1]);
  const [x, y] = fromTheTop.at(role === "label" ? 0 : -1);
  const dy = { label: "-0.3em", detection: "1em", other: "2.3em" }[role];
  addSvgElement(group, "text", { x, y, dy }, nameOf(object));
}

/** Hide each name that would overlap a more important one. The subject's names are drawn last, and all stay. */
function hideOverlappingNames(svg, fontSize) {
  const shown = []; // where each visible name lies, in units of the font's size
  for (const name of findAll("text", svg).reverse()) {
    const [x, y, dy] = ["x", "y", "dy"].map((attribute) => parseFloat(name.getAttribute(attribute)));
    const left = x / fontSize;
    const right = left + LETTER_WIDTH * name.textContent.length;
    const baseline = y / fontSize + dy;
    const onSameLine = shown.filter((each) => Math.abs(each.baseline - baseline) < 1);
    const overlaps = onSameLine.some((each) => each.left < right && left < each.right);
    const isHidden = overlaps && name.parentElement.classList.contains("context");
    name.style.visibility = isHidden ? "hidden" : "";
    if (!isHidden) shown.push({ left, right, baseline });
  }
}

/** Return the square around everything that the subject draws. */
function squareAround(subject) {
  const boxes = ROLES.filter((role) => subject[role]).map((role) => subject[role].box);
  const [left, top] = [0, 1].map((side) => Math.min(...boxes.map((box) => box[side])));
  const [right, bottom] = [2, 3].map((side) => Math.max(...boxes.map((box) => box[side])));
  const side = Math.max(CROP_MARGIN * (right - left), CROP_MARGIN * (bottom - top), MIN_CROP_SIDE);
  return { x: (left + right - side) / 2, y: (top + bottom - side) / 2, side };
}

function drawCrop(parent, subject) {
  const svg = drawImage(parent, subject.image);
  const { x, y, side } = squareAround(subject);
  svg.setAttribute("viewBox", [x, y, side, side].join(" "));
  for (const role of ROLES) {
    if (subject[role]) drawObject(svg, subject[role], role);
  }
}

/** Draw the whole image with its labels and kept detections, and with the subject on top. Return the SVG. */
function drawWholeImage(parent, subject) {
  const svg = drawImage(parent, subject.image);
  for (const [role, inImage] of Object.entries({ label: subject.image.labels, ...subject.context })) {
    for (const object of inImage.filter((each) => each !== subject[role])) {
      const classes = `${role} context${object.isIgnored ? " ignored" : ""}`;
      drawName(drawObject(svg, object, classes), object, role);
    }
  }
  const { x, y, side } = squareAround(subject);
  addSvgElement(svg, "rect", { x, y, width: side, height: side, class: "frame" });
  for (const role of ROLES) {
    if (subject[role]) drawName(drawObject(svg, subject[role], role), subject[role], role);
  }
  return svg;
}

function writeCaption(parent, subject) {
  addElement(parent, "b", { textContent: subject.title });
  for (const line of subject.lines.filter(Boolean)) addElement(parent, "span", { textContent: ` ${line}` });
}
