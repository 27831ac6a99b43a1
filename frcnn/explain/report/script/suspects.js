// Filters the labels that are probably wrong.

const suspectGallery = new Gallery("suspects", suspectSubject);

function showSuspects() {
  const rows = suspects.filter((row) =>
    ["label", "kind", "split"].every((column) => isChosen(`suspect-${column}`, row[column])),
  );
  byId("suspects-count").textContent = `The filters match ${counted(total(rows), "label")}.`;
  suspectGallery.show(rows);
  showMarks();
}

function suspectSubject(suspect) {
  const image = images[suspect.image];
  const label = image.labels[suspect.index];
  const detection = image.detections[suspect.detection];
  const title = `${suspect.rank}. ${data.suspectKinds[suspect.kind]}.`;
  const lines = [label && `Label: ${nameOf(label)}.`, `Detected: ${nameOf(detection)}.`, `Split: ${suspect.split}.`];
  return { image, label, detection, title, lines, suspect, ...contextAt(image, data.bestStop) };
}
