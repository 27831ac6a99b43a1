// Connects the controls to the sections, and starts the page.
//
// The controls have autocomplete="off", because a browser restores their values without telling the script.
// The script restores them itself, when the user comes back to the page.

const CONTROLS_KEY = `frcnn controls ${location.pathname} ${data.stops[data.bestStop]}`;
const controls = findAll(".filters select, .filters input");

function showThreshold() {
  byId("reset-threshold").disabled = chosenStop() === data.bestStop;
  showCounts(chosenStop());
  showErrors();
}

// The function that redraws a section, by the id of the section's controls.
const sections = {
  "threshold-filters": showThreshold,
  "errors-filters": showErrors,
  "suspects-filters": showSuspects,
  ...(data.otherRun && { "changes-filters": showChanges }),
};

function update(filtersId) {
  sections[filtersId]();
  remember("sessionStorage", CONTROLS_KEY, Object.fromEntries(controls.map((each) => [each.id, each.value])));
}

/** Clear the filters of the errors, and then set the given ones by their ids. */
function filterErrors(values) {
  const cleared = { label: "", kind: "", size: "", ratio: "", "score-limit": data.stops.length };
  for (const id of Object.keys(cleared)) byId(id).value = values[id] ?? cleared[id];
  update("errors-filters");
}

function resetThreshold() {
  byId("threshold").value = data.bestStop;
  update("threshold-filters");
}

/** Show the errors that a link counts. A link outside the slider's sections counts at the best threshold. */
function followLink(event) {
  const link = event.target.closest("a[data-kind]");
  if (!link) return;
  if (!byId("at-threshold").contains(link)) resetThreshold();
  filterErrors(link.dataset);
}

function start() {
  const saved = recall("sessionStorage", CONTROLS_KEY);
  for (const control of controls) control.value = saved[control.id] ?? control.value;
  for (const id of Object.keys(sections)) {
    byId(id).addEventListener("input", () => update(id));
    update(id);
  }
  byId("reset-threshold").addEventListener("click", resetThreshold);
  byId("clear-filters").addEventListener("click", () => filterErrors({}));
  document.addEventListener("click", followLink);
}

start();
