// Recounts the totals, the funnel and the confusion matrix at the slider's threshold.
// The page arrives with Python's counts at the recommended threshold, so it can be read without this script.

/** Return the sum of the rows' counts for each key that `keyOf` gives. Missing keys give 0. */
function tally(rows, keyOf) {
  const sums = new Map();
  for (const row of rows) {
    const key = String(keyOf(row));
    sums.set(key, (sums.get(key) ?? 0) + row.count);
  }
  return (...key) => sums.get(String(key)) ?? 0;
}

/** Write a count into a table cell or its link, and shade the cell by the count's share of `whole`. */
function setCell(cell, count, whole) {
  const text = cell.firstElementChild;
  text.textContent = count;
  text.hidden = count === 0;
  cell.style.setProperty("--share", count ? count / whole : -1);
}

function showCounts(stop) {
  const missed = objects.filter((object) => stepOf(object, stop) !== FOUND);
  const confused = missed.filter((object) => object.confusedStop >= stop);
  const kept = falsePositives.filter((row) => row.stop >= stop);
  const found = total(objects) - total(missed);
  const totals = {
    threshold: data.stops[stop].toFixed(3),
    found,
    missed: total(missed),
    confused: total(confused),
    false: total(kept),
    precision: percent(found, found + total(kept)),
    recall: percent(found, total(objects)),
  };
  for (const element of findAll("[data-total]")) element.textContent = totals[element.dataset.total];
  showFunnel(stop);
  for (const table of findAll("table[data-by]")) showGroups(table, stop);
  showConfusion(missed, confused, kept);
}

function showFunnel(stop) {
  const lostAt = tally(objects, (object) => stepOf(object, stop));
  const all = total(objects);
  let left = all;
  findAll("#funnel-table tbody tr").forEach((row, step) => {
    left -= lostAt(step);
    row.querySelector(".lost-count").textContent = lostAt(step);
    row.querySelector(".left-count").textContent = left;
    row.querySelector(".lost").style.width = percent(lostAt(step), all);
    row.querySelector(".left").style.width = percent(left, all);
  });
}

/** Fill a table of the funnel by class, size or ratio. Its `data-by` names that column of `objects`. */
function showGroups(table, stop) {
  const groupOf = (object) => object[table.dataset.by];
  const inGroup = tally(objects, groupOf);
  const lostAt = tally(objects, (object) => [groupOf(object), stepOf(object, stop)]);
  for (const row of findAll("tbody tr", table)) {
    const group = row.dataset.group;
    row.querySelector(".recall").textContent = percent(lostAt(group, FOUND), inGroup(group));
    for (const cell of findAll("[data-step]", row)) setCell(cell, lostAt(group, cell.dataset.step), inGroup(group));
  }
}

function showConfusion(missed, confused, keptFalsePositives) {
  const [labelled, missedOf, confusedOf, falseOf] = [objects, missed, confused, keptFalsePositives].map((rows) =>
    tally(rows, (row) => row.label),
  );
  const confusedAs = tally(confused, (object) => object.confusedAs);
  const pairs = tally(confused, (object) => [object.label, object.confusedAs]);

  function countAt(row, column) {
    if (row === "false") return falseOf(column);
    if (row === "unlabelled") return falseOf(column) - confusedAs(column);
    if (column === "missed") return missedOf(row);
    if (column === "undetected") return missedOf(row) - confusedOf(row);
    return row === column ? labelled(row) - missedOf(row) : pairs(row, column);
  }

  const allFalse = total(keptFalsePositives);
  for (const cell of findAll("#confusion-table [data-column]")) {
    const row = cell.parentElement.dataset.row;
    const isClass = row !== "false" && row !== "unlabelled";
    setCell(cell, countAt(row, cell.dataset.column), isClass ? labelled(row) : allFalse);
  }
}
