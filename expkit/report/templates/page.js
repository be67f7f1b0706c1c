// The URL's fragment is the whole view. A control only changes the fragment, and `render` shows what that says.
let view = new URLSearchParams();
const drawn = new Map();

function change(edit, replace = false) {
  const next = new URLSearchParams(view);
  edit(next);
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  render();
}

function setView(name, value, replace) {
  change((next) => (value ? next.set(name, value) : next.delete(name)), replace);
}

// Skips the parts of the page whose share of the view has not changed.
function update(part, names, show) {
  const state = JSON.stringify(names.map((name) => view.getAll(name)));
  if (drawn.get(part) !== state) show();
  drawn.set(part, state);
}

const runRows = all("#runs tbody tr");
const groupRows = all("#seeds tbody tr");
const named = new Map(data.runs.map((run) => [run.name, run]));
const firsts = new Map(data.runs.toReversed().map((run) => [run.group, run]));
const pickOf = (run) => `run:${run.name}`;
const groupPickOf = (group) => `group:${firsts.get(group).name}`;

// A pick keeps its place in the list, and so its colour, when another is removed.
function togglePick(pick) {
  const picks = view.getAll("pick");
  const place = picks.includes(pick) ? picks.indexOf(pick) : [...picks, ""].indexOf("");
  picks[place] = picks[place] ? "" : pick;
  change((next) => {
    next.delete("pick");
    for (const own of picks.slice(0, picks.findLastIndex(Boolean) + 1)) next.append("pick", own);
  });
}

// Returns the runs to plot and their colours. Without picks, the best groups that pass the filter are coloured.
function chosen(passing) {
  const picks = view.getAll("pick");
  const palette = (place) => COLOURS[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 55%, 45%)`;
  const colours = new Map();
  const legend = new Map();
  picks.forEach((pick, place) => {
    const run = named.get(pick.replace(/^\w+:/, ""));
    if (!run) return;
    colours.set(pick.startsWith("run:") ? run : run.group, palette(place));
    legend.set(palette(place), pick.startsWith("run:") ? run.name : data.groups[run.group]);
  });
  const colour = (run) => colours.get(run) ?? colours.get(run.group) ?? GREY;
  if (colours.size) return { runs: passing.filter((run) => colour(run) !== GREY), passing, colour, legend };
  const present = new Set(passing.map((run) => run.group));
  const groups = data.order.filter((group) => present.has(group));
  groups.slice(0, COLOURS.length).forEach((group, place) => {
    colours.set(group, palette(place));
    legend.set(palette(place), data.groups[group]);
  });
  if (groups.length > colours.size) legend.set(GREY, "others");
  return { runs: passing, passing, colour, legend };
}

let plotted;
function select() {
  let test = () => false;
  let problem;
  const used = new Set();
  try {
    test = parseFilter(view.get("filter") ?? "", all("#columns input:checked").map((box) => box.value), used);
  } catch (error) {
    problem = error.message;
  }
  const passing = data.runs.filter(test);
  byId("count").textContent = problem ?? `${passing.length} of ${data.runs.length} runs`;
  byId("count").classList.toggle("wrong", Boolean(problem));
  byId("used").textContent = used.size && !problem ? `Filtered by ${[...used].join("; ")}.` : "";
  document.body.classList.toggle("filtered", passing.length < data.runs.length);
  plotted = chosen(passing);
  const picks = new Set(view.getAll("pick"));
  const passes = new Set(passing);
  const mark = (row, run, pick) => {
    row.cells[0].style.setProperty("--colour", plotted.colour(run));
    row.querySelector("input").checked = picks.has(pick);
  };
  runRows.forEach((row, place) => {
    row.hidden = !passes.has(data.runs[place]);
    mark(row, data.runs[place], pickOf(data.runs[place]));
  });
  groupRows.forEach((row, group) => {
    row.hidden = !runsOfGroups.get(group).some((run) => passes.has(run));
    mark(row, { group }, groupPickOf(group));
  });
  all("#parents tbody tr, #notes li:has(b)").forEach((own) => (own.hidden = !passes.has(named.get(own.firstElementChild.textContent))));
  if (byId("unpick")) byId("unpick").hidden = !picks.size;
  const entries = [...plotted.legend].map(([own, text]) => element("span", { style: `--colour: ${own}` }, text));
  byId("legend")?.replaceChildren(...entries);
}

// Numbers, then text, then empty cells, whichever way the column is sorted.
function sort(table) {
  const wanted = view.get(`sort-${table.id}`) ?? "";
  const sign = wanted.startsWith("-") ? -1 : 1;
  const header = all("th", table).find((own) => own.dataset.title === wanted.slice(1));
  all("th", table).forEach((other) => other.removeAttribute("aria-sort"));
  if (header) header.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...table.tBodies[0].rows].map((row) => {
    const { dataset = { order: 0 }, textContent: text } = row.cells[header?.cellIndex] ?? {};
    const place = Number(row.dataset.run ?? row.dataset.place);
    return { row, place, text, number: Number(dataset.order), kind: "order" in dataset ? 0 : text ? 1 : 2 };
  });
  const within = (a, b) => (a.kind ? collator.compare(a.text, b.text) : a.number - b.number);
  rows.sort((a, b) => a.kind - b.kind || sign * within(a, b) || a.place - b.place);
  table.tBodies[0].replaceChildren(...rows.map(({ row }) => row));
}

function fold() {
  const folded = Number(byId("runs").dataset.folded);
  all("#runs tbody tr:not([hidden])").forEach((row, place) => row.classList.toggle("beyond", place >= folded));
  byId("listing").classList.toggle("unfolded", view.has("all"));
  if (byId("unfold")) byId("unfold").checked = view.has("all");
}

// "column" lists those that are not as they were at first.
function showColumns() {
  const rules = all("#columns input").map((box, place) => {
    box.checked = data.hidden.includes(box.value) === view.getAll("column").includes(box.value);
    return box.checked ? "" : `#runs tr > :nth-child(${place + 2}) { display: none; }`;
  });
  byId("hidden-columns").textContent = rules.join("");
}

function showDifferences() {
  const pair = all("#differences select").map((select) => data.runs[select.value]);
  const rows = data.settings
    .map((key, place) => [key, ...pair.map((run) => run.settings[place] ?? "(not recorded)")])
    .filter(([, one, other]) => one !== other);
  byId("pair").tBodies[0].replaceChildren(...(rows.length ? rows : [["None differs.", "", ""]]).map((row) => tableRow(row)));
}

function showRun() {
  const run = named.get(view.get("run"));
  all("#run .plot").forEach((plot) => Plotly.purge(plot));
  if (!run) return byId("run").close();
  byId("run").replaceChildren(...describe(run, (other) => setView("run", other?.name)));
  if (!byId("run").open) byId("run").showModal();
  drawDiagnostics(run);
}

const menus = [];
// The address holds one of `values`. Choosing another drops the zoom of the plots that it changes.
function offer(select, name, options, first, values = options) {
  options.forEach((option, place) => select.add(new Option(option, place)));
  select.addEventListener("change", () => setUnzoomed(select, name, values[select.value]));
  menus.push(() => (select.value = values.includes(view.get(name)) ? values.indexOf(view.get(name)) : first));
}

function setUnzoomed(control, name, value) {
  change((next) => {
    all(".plot", control.closest(".curves, section")).forEach((plot) => next.delete(plot.dataset.zoom));
    value ? next.set(name, value) : next.delete(name);
  });
}

let typing;
function render() {
  view = new URLSearchParams(location.hash.slice(1));
  if (!typing) byId("filter").value = view.get("filter") ?? "";
  menus.forEach((set) => set());
  showColumns();
  const selection = ["filter", "pick", ...(view.has("filter") ? ["column"] : [])];
  update("selection", selection, select);
  all(".sortable").forEach((table) => update(table, [`sort-${table.id}`], () => sort(table)));
  fold();
  if (byId("means")) byId("means").checked = view.has("means");
  all(".curves").forEach((panel, place) => {
    panel.querySelector("input").checked = view.has(`log${place}`);
    update(panel, [...selection, `curve${place}`, `log${place}`, `zoom${place}`, "means"], () => drawCurves(panel, plotted));
  });
  update("effects", [...selection, "effect", "stage", ...data.axes.map((_, place) => `zoom-effect${place}`)], () => drawEffects(plotted));
  if (byId("chooser")) update("chooser", ["first", "second", "compared"], showChosenPair);
  showDifferences();
  update("run", ["run"], showRun);
}

const tick = (pick) => element("input", { type: "checkbox", ariaLabel: "Plot", onchange: () => togglePick(pick) });
runRows.forEach((row, place) => {
  const run = data.runs[place];
  const name = element("button", { className: "name", onclick: () => setView("run", run.name) }, run.name);
  row.cells[0].replaceChildren(tick(pickOf(run)), name);
  if (run.details.cause) {
    row.cells[1].dataset.title = run.status;
    row.cells[1].append(element("small", {}, run.details.cause));
  }
});
groupRows.forEach((row, group) => row.cells[0].prepend(tick(groupPickOf(group))));

const firstLog = data.metrics.findIndex((metric) => metric.startsWith("train/"));
all(".curves").forEach((panel, place) => {
  offer(panel.querySelector("select"), `curve${place}`, data.metrics, place && Math.max(firstLog, 1));
  panel.querySelector("input").addEventListener("change", ({ target }) => setUnzoomed(target, `log${place}`, target.checked && 1));
});
const bySweep = [...Map.groupBy(data.runs, (run) => run.sweep)];
const sweeps = bySweep.map(([sweep]) => sweep);
if (byId("effects")) {
  const sizes = bySweep.map(([, runs]) => new Set(runs.map((run) => run.group)).size);
  offer(byId("effect"), "effect", data.metrics, 0);
  offer(byId("stage"), "stage", bySweep.map(([, [run]]) => sweepOf(run) ?? "outside sweeps"), sizes.indexOf(Math.max(...sizes)));
  byId("stage").hidden = sweeps.length < 2;
}
if (byId("chooser")) {
  const [first, second, metric] = all("#chooser select");
  const names = data.groups.map((_, group) => firsts.get(group).name);
  offer(first, "first", data.groups, chooser.first[0], names);
  offer(second, "second", data.groups, chooser.first.at(-1), names);
  offer(metric, "compared", chooser.metrics.map(([, title]) => title), 0, chooser.metrics.map(([name]) => name));
}
byId("means")?.addEventListener("change", ({ target }) => setView("means", target.checked && 1));
byId("to-runs").addEventListener("click", () => byId("listing").scrollIntoView());
byId("filter").placeholder = exampleFilter();
all("#differences select").forEach((select, place) => {
  offer(select, `diff${place}`, [...named.keys()], place * (data.runs.length - 1));
});
all(".sortable th").forEach((header) => {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? "-" : "+";
    setView(`sort-${header.closest("table").id}`, sign + header.dataset.title);
  });
});
all("#columns input").forEach((box) => {
  box.addEventListener("change", () => {
    change((next) => next[next.has("column", box.value) ? "delete" : "append"]("column", box.value));
  });
});
all(".save").forEach((button) => {
  button.addEventListener("click", () => saveTable(byId(button.dataset.table), button.dataset.table));
});
byId("unfold")?.addEventListener("change", ({ target }) => setView("all", target.checked && 1));
byId("unpick")?.addEventListener("click", () => setView("pick", null));
byId("run").addEventListener("cancel", () => setView("run", null));

// One spell of typing is one entry in the history.
let isEditing = false;
byId("filter").addEventListener("blur", () => (isEditing = false));
byId("filter").addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => {
    setView("filter", target.value, isEditing);
    [typing, isEditing] = [undefined, true];
  }, 150);
});

// After Back, a browser also puts its own memory of the controls back, later than the page's script has run.
all("input, select").forEach((control) => (control.autocomplete = "off"));
addEventListener("popstate", () => {
  clearTimeout(typing);
  [typing, isEditing] = [undefined, false];
  render();
  setTimeout(render);
});
addEventListener("pageshow", () => setTimeout(render));
render();
