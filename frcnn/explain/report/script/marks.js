// Lets the user mark suspect labels as right or wrong, and save the marks as a CSV file.
// A mark belongs to a label's file and box, so a later report on the same images shows it too.

const MARKS_KEY = "frcnn label marks";
const VERDICTS = { right: { text: "Label is right", key: "r" }, wrong: { text: "Label is wrong", key: "w" } };

let marks = recall("localStorage", MARKS_KEY);
let marksAreStored = true;

function addMarkButtons(parent, suspect) {
  const group = addElement(parent, "span", { className: "marks" });
  for (const [verdict, { text, key }] of Object.entries(VERDICTS)) {
    const button = addElement(group, "button", { textContent: text, className: verdict });
    Object.assign(button.dataset, { suspect: suspect.key, verdict, keys: key });
    button.setAttribute("aria-pressed", marks[suspect.key] === verdict);
    button.addEventListener("click", () => toggleMark(suspect, verdict));
  }
}

function toggleMark(suspect, verdict) {
  marks[suspect.key] = marks[suspect.key] === verdict ? undefined : verdict;
  marksAreStored = remember("localStorage", MARKS_KEY, marks);
  showMarks();
}

function showMarks() {
  for (const button of findAll("[data-verdict]")) {
    button.setAttribute("aria-pressed", marks[button.dataset.suspect] === button.dataset.verdict);
  }
  const markedAs = tally(suspects, (suspect) => marks[suspect.key]);
  byId("marks-count").textContent =
    `You have marked ${counted(markedAs("wrong"), "label")} as wrong and ${markedAs("right")} as right.` +
    (marksAreStored ? "" : " This browser cannot remember the marks, so save them before you leave the page.");
  byId("save-marks").disabled = markedAs("wrong") + markedAs("right") === 0;
}

/** Download the marked rows of the suspects' CSV file, with the verdict as a new last column. */
function saveMarks() {
  const marked = suspects.filter((suspect) => marks[suspect.key]);
  const lines = [`${data.csvHeader},verdict`, ...marked.map((suspect) => `${suspect.csv},${marks[suspect.key]}`)];
  const file = new Blob([lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  const link = addElement(document.body, "a", { href: URL.createObjectURL(file), download: "checked_labels.csv" });
  link.click();
  link.remove();
}

byId("save-marks").addEventListener("click", saveMarks);

// Another tab changed the marks. Without this, the next mark in this tab would undo that change.
window.addEventListener("storage", () => {
  marks = recall("localStorage", MARKS_KEY);
  showMarks();
});
