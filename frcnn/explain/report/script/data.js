// Reads the data that browser_data.py put into the page.
// The files in this folder share one scope. page.py joins them in the order of its list `SCRIPTS`.

const data = JSON.parse(document.getElementById("data").textContent);

/** Return a table that is stored as one list for each column as a list of objects, one for each row. */
function rowsOf(table) {
  const columns = Object.entries(table);
  const [, firstColumn] = columns[0];
  return firstColumn.map((_, row) => Object.fromEntries(columns.map(([name, values]) => [name, values[row]])));
}

const images = data.images.map((image) => ({
  ...image,
  url: `data:image/jpeg;base64,${image.jpeg}`,
  labels: rowsOf(image.labels),
  detections: rowsOf(image.detections),
  compared: image.compared && { detection: rowsOf(image.compared.ours), other: rowsOf(image.compared.theirs) },
}));

// These tables cover the whole split. A row whose image is not in the page stands for `count` equal rows.
const objects = rowsOf(data.objects);
const falsePositives = rowsOf(data.falsePositives);
const changes = rowsOf(data.changes);
const suspects = rowsOf(data.suspects);

const FOUND = data.steps.length;
const TRUE_POSITIVE = data.kinds.length;
const kindIndex = (name) => data.kinds.findIndex((kind) => kind.name === name);

/** Return the index of the funnel step that loses the object at the threshold `stop`, or else FOUND. */
function stepOf(object, stop) {
  if (object.stop >= stop) return FOUND;
  const hasOnlyAGoodBox = object.boxStop >= stop;
  return hasOnlyAGoodBox ? FOUND - 1 : object.step;
}

/** Return how many objects or detections the rows stand for. */
function total(rows) {
  return rows.reduce((sum, row) => sum + row.count, 0);
}

/** Return a subject's `context` and `threshold`, for the detections that reach the threshold `stop`. */
function contextAt(image, stop) {
  return { context: { detection: image.detections.filter((each) => each.stop >= stop) }, threshold: data.stops[stop] };
}

/** Return the detection with the highest score among those that are on the labelled object `index`. */
function bestOn(detections, index, isWanted) {
  const onObject = detections.filter((each) => each.target === index && isWanted(each));
  return onObject.sort((a, b) => b.score - a.score)[0];
}
