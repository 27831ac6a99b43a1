// Filters the objects that only one of two compared runs finds.

const changeGallery = data.otherRun && new Gallery("changes", changeSubject);
const isKept = (detection) => detection.isKept; // whether it reaches its own run's best threshold

function showChanges() {
  const rows = changes.filter((row) => isChosen("change", row.change) && isChosen("change-label", row.label));
  byId("changes-count").textContent = `The filters match ${counted(total(rows), "object")}.`;
  changeGallery.show(rows);
}

function changeSubject(row) {
  const image = images[row.image];
  const label = image.labels[row.index];
  const [detection, outcome] = outcomeOn(row.index, image.compared.detection);
  const [other, otherOutcome] = outcomeOn(row.index, image.compared.other);
  const title = `Only ${row.change === "gained" ? "this run" : data.otherRun} finds this ${nameOf(label)}.`;
  const lines = [`This run: ${outcome}.`, `${data.otherRun}: ${otherOutcome}.`];
  const context = { detection: image.compared.detection.filter(isKept), other: image.compared.other.filter(isKept) };
  return { image, label, detection, other, title, lines, context, threshold: data.comparedThreshold };
}

/** Return the detection that best shows what a run made of the labelled object, and a phrase about it. */
function outcomeOn(index, detections) {
  const correct = bestOn(detections, index, (each) => each.kind === TRUE_POSITIVE);
  if (correct && isKept(correct)) return [correct, nameOf(correct)];
  const wrong = bestOn(detections, index, isKept);
  if (wrong) return [wrong, `${nameOf(wrong)}, ${data.kinds[wrong.kind].title}`];
  return correct ? [correct, `${nameOf(correct)}, under its threshold`] : [undefined, "no detection"];
}
