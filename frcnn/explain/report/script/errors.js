// Filters the missed objects and the false positives. The counts and the crops come from the same rows.

const chosenStop = () => Number(byId("threshold").value);
const errorGallery = new Gallery("errors", (row) => ("kind" in row ? falseSubject(row) : missedSubject(row)));

function showErrors() {
  const stop = chosenStop();
  const hiddenStop = Number(byId("score-limit").value); // The slider's last position is past every stop.
  const inGroups = (row) => ["label", "size", "ratio"].every((group) => isChosen(group, row[group]));
  const missed = objects.filter((row) => {
    const step = data.steps[stepOf(row, stop)];
    return step && inGroups(row) && isChosen("kind", "missed", `missed:${step.name}`);
  });
  const wrong = falsePositives.filter((row) => {
    const isInRange = row.stop >= stop && row.stop < hiddenStop;
    return isInRange && inGroups(row) && isChosen("kind", "false", `false:${data.kinds[row.kind].name}`);
  });

  byId("score-limit-value").textContent = data.stops[hiddenStop]?.toFixed(3) ?? "off";
  byId("errors-count").textContent =
    `${counted(total(missed), "missed object")} and ${counted(total(wrong), "false positive")} match the filters.`;
  const ofKind = tally(wrong, (row) => row.kind);
  findAll("#kind-counts b").forEach((element, kind) => (element.textContent = ofKind(kind)));

  // The most striking errors come first: the largest missed objects, and the most confident false positives.
  missed.sort((a, b) => b.size - a.size);
  wrong.sort((a, b) => b.stop - a.stop);
  errorGallery.show(inTurns(wrong, missed));
}

/** Return the items of both lists, taking one from each in turn. */
function inTurns(first, second) {
  const turns = Array.from({ length: Math.max(first.length, second.length) }, (_, i) => [first[i], second[i]]);
  return turns.flat().filter(Boolean);
}

function falseSubject(row) {
  const image = images[row.image];
  const detection = image.detections[row.index];
  const label = image.labels[detection.target];
  const lines = [`Detected: ${nameOf(detection)}.`, label && `Label: ${nameOf(label)}.`];
  const title = `False positive: ${data.kinds[row.kind].title}.`;
  return { image, label, detection, title, lines, ...contextAt(image, chosenStop()) };
}

function missedSubject(row) {
  const image = images[row.image];
  const label = image.labels[row.index];
  const step = data.steps[stepOf(row, chosenStop())];
  const detection = detectionLostAt(step.name, image, row.index);
  const lines = [step.reason, detection && `Detected: ${nameOf(detection)}.`];
  return { image, label, detection, title: `Missed: ${nameOf(label)}.`, lines, ...contextAt(image, chosenStop()) };
}

/** Return the detection that shows why the funnel step lost the object. Most steps leave no such detection. */
function detectionLostAt(stepName, image, index) {
  const bestOfKind = (kind) => bestOn(image.detections, index, (each) => each.kind === kind);
  const withGoodBox = image.detections[image.labels[index].boxDetection];
  switch (stepName) {
    case "class":
      return bestOfKind(kindIndex("wrong_class"));
    case "box":
      return bestOfKind(kindIndex("loose_box"));
    case "threshold":
      return bestOfKind(TRUE_POSITIVE) ?? withGoodBox;
    case "mask":
    case "rotated_box":
      return withGoodBox;
    default:
      return undefined;
  }
}
