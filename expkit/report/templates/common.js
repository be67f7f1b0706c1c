const data = JSON.parse(document.getElementById("data").textContent);
const embedded = new Map(JSON.parse(document.getElementById("embedded").textContent));
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const collator = new Intl.Collator("en", { numeric: true });

// Strings among the children become text, and never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tableRow = (texts, tag = "td") => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));

// Saves the columns that are shown of the rows that the filter lets through, with unrounded numbers.
function saveTable(table, name) {
  const shown = [...table.rows[0].cells].map((cell) => getComputedStyle(cell).display !== "none");
  const text = (cell) => {
    const own = cell.dataset.title ?? cell.querySelector("select")?.selectedOptions[0].text ?? cell.textContent;
    return "order" in cell.dataset && Number.isFinite(Number(own)) ? cell.dataset.order : own;
  };
  const rows = [...table.rows].filter((row) => !row.hidden);
  saveRows(rows.map((row) => [...row.cells].filter((_, place) => shown[place] ?? true).map(text)), name);
}

function saveRows(rows, name) {
  const quoted = (own) => {
    if (own.trim() && Number.isFinite(Number(own))) return own;
    return `"${/^[=+\-@\t\r]/.test(own) ? "'" : ""}${own.replaceAll('"', '""')}"`;
  };
  const lines = rows.map((row) => `${row.map(quoted).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  element("a", { href, download: `${name}.csv` }).click();
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const average = (values) => sum(values) / values.length;
const brief = (value) => String(Number(value.toPrecision(4)));

function variance(values) {
  const mean = average(values);
  return sum(values.map((value) => (value - mean) ** 2)) / (values.length - 1);
}

const stageOf = (run) => data.texts[run.sweep][0];
const studyOf = (run) => data.texts[run.sweep][1];
const sweepOf = (run) => data.texts[run.sweep][2];
const runsOfGroups = Map.groupBy(data.runs, (run) => run.group);

// Returns the first run of each seed that has a final value, which are those that a mean counts.
function counted(runs, metric) {
  const firsts = new Map(runs.filter((run) => run.final[metric]).map((run) => [run.repeat, run]).reverse());
  return [...firsts.values()].reverse();
}
