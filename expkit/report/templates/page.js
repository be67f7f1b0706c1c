"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const COLOURS = ["#2a62c9", "#e8770e", "#1f9d6b", "#c93a6e", "#7d55c7", "#1ba3c4", "#8c613c", "#b8a000"];
const GREY = "#c3cad4";
const collator = new Intl.Collator("en", { numeric: true });

// Plotly reads tags and entities in any text that it is given.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

let shown = [];
let colours = new Map();
const colour = (run) => colours.get(run.group) ?? GREY;

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function offer(select, names, chosen, onChange) {
  names.forEach((name, place) => select.add(new Option(name, place)));
  select.value = chosen;
  select.addEventListener("change", onChange);
}

// Numbers, then text, then empty cells, whichever way the column is sorted.
function sortBy(header) {
  const table = header.closest("table");
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  all("th", table).forEach((other) => other.removeAttribute("aria-sort"));
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[header.cellIndex];
    return { row, text, number: Number(dataset.order), kind: "order" in dataset ? 0 : text ? 1 : 2 };
  });
  rows.sort((a, b) => a.kind - b.kind || sign * (a.kind ? collator.compare(a.text, b.text) : a.number - b.number));
  table.tBodies[0].replaceChildren(...rows.map(({ row }) => row));
  if (table.id === "runs") follow();
}

function draw(plot, traces, xaxis, yaxis) {
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 48, r: 12, t: 12, b: 40 },
    font: { family: "system-ui, sans-serif", color: "#5f6b7a" },
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  // Only buttons that work offline.
  const modeBarButtons = [["toImage", "zoom2d", "pan2d", "resetScale2d"]];
  Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons });
}

// One trace for each colour, with gaps between its runs: a thousand traces would take seconds.
function drawCurves(panel) {
  const metric = panel.querySelector("select").value;
  const traces = new Map();
  for (const run of shown.filter((run) => run.curves[metric])) {
    const { x, y } = run.curves[metric];
    const mode = x.length > 1 ? "lines" : "markers";
    const key = colour(run) + mode;
    if (!traces.has(key)) {
      const style = { color: colour(run), width: colour(run) === GREY ? 1 : 1.8 };
      const hovertemplate = "%{text}<br>step %{x:d}: %{y}<extra></extra>";
      traces.set(key, { x: [], y: [], text: [], mode, line: style, marker: { color: style.color }, hovertemplate });
    }
    const trace = traces.get(key);
    trace.x.push(...x, null);
    trace.y.push(...y, null);
    trace.text.push(...Array(x.length + 1).fill(plain(run.name)));
  }
  const greyFirst = [...traces.values()].sort((a, b) => (b.line.color === GREY) - (a.line.color === GREY));
  const type = panel.querySelector("input").checked ? "log" : "linear";
  draw(panel.querySelector(".plot"), greyFirst, { title: { text: "step" }, type: "linear" }, { type });
}

function drawEffects() {
  all("#effects .plot").forEach((plot, place) => {
    const metric = document.querySelector("#effects select").value;
    const key = data.axes[place];
    const runs = shown.filter((run) => run.last[metric] !== null && run.settings[key] !== null);
    runs.sort((a, b) => colours.has(a.group) - colours.has(b.group));
    const isNumeric = runs.every((run) => run.numbers[key] !== null);
    const x = runs.map((run) => (isNumeric ? run.numbers[key] : plain(run.settings[key])));
    const values = [...new Set(x)].sort(isNumeric ? (a, b) => a - b : collator.compare);
    const isWide = values[0] > 0 && values.at(-1) >= 30 * values[0];
    const ticks = values.length <= 8 ? { tickvals: values, ticktext: values.map(String) } : isWide ? { dtick: 1 } : {};
    const xaxis = isNumeric
      ? { type: isWide ? "log" : "linear", ...ticks }
      : { type: "category", categoryarray: values };
    const trace = {
      x,
      y: runs.map((run) => run.last[metric]),
      text: runs.map((run) => `${plain(run.name)} (${run.status})`),
      mode: "markers",
      marker: {
        size: runs.length > 100 ? 6 : 10,
        opacity: 0.85,
        color: runs.map(colour),
        symbol: runs.map((run) => (run.final[metric] ? "circle" : "circle-open")),
      },
      hovertemplate: "%{text}<br>%{y}<extra></extra>",
    };
    draw(plot, [trace], { ...xaxis, title: { text: plain(data.settings[key]) } }, { type: "linear" });
  });
}

// The plots show the rows that the filter lets through, and the groups at the top of the table get the colours.
function follow() {
  const rows = all("#runs tbody tr:not([hidden])");
  shown = rows.map((row) => data.runs[row.dataset.run]);
  const groups = [...new Set(shown.map((run) => run.group))];
  colours = new Map(groups.slice(0, COLOURS.length).map((group, place) => [group, COLOURS[place]]));
  const folded = Number(document.getElementById("runs").dataset.folded);
  rows.forEach((row, place) => {
    row.cells[0].style.setProperty("--colour", colour(shown[place]));
    row.classList.toggle("beyond", place >= folded);
  });

  const entries = [...colours].map(([group, own]) => [data.groups[group], own]);
  if (groups.length > colours.size) entries.push(["others (sort or filter the runs to colour them)", GREY]);
  document.getElementById("legend")?.replaceChildren(
    ...entries.map(([text, own]) => Object.assign(element("span", text), { style: `--colour: ${own}` })),
  );
  all(".curves").forEach(drawCurves);
  drawEffects();
}

function filter(text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const row of all("#runs tbody tr")) {
    const run = data.runs[row.dataset.run];
    const about = [run.name, run.status, ...run.settings].join(" ").toLowerCase();
    row.hidden = !words.every((word) => about.includes(word));
  }
  follow();
}

function showDifferences() {
  const pair = all("#differences select").map((select) => data.runs[select.value]);
  const rows = data.settings
    .map((key, place) => [key, ...pair.map((run) => run.settings[place] ?? "(not recorded)")])
    .filter(([, one, other]) => one !== other);
  document.querySelector("#differences tbody").replaceChildren(
    ...(rows.length ? rows : [["None differs.", "", ""]]).map((texts) => {
      const row = document.createElement("tr");
      row.append(...texts.map((text) => element("td", text)));
      return row;
    }),
  );
}

const firstLog = data.metrics.findIndex((metric) => metric.startsWith("train/"));
all(".curves").forEach((panel, place) => {
  offer(panel.querySelector("select"), data.metrics, place && Math.max(firstLog, 1), () => drawCurves(panel));
  panel.querySelector("input").addEventListener("change", () => drawCurves(panel));
});
all("#effects select").forEach((select) => offer(select, data.metrics, 0, drawEffects));
all("#differences select").forEach((select, place) => {
  offer(select, data.runs.map((run) => run.name), place * (data.runs.length - 1), showDifferences);
});
all(".sortable th").forEach((header) => header.addEventListener("click", () => sortBy(header)));

document.getElementById("unfold")?.addEventListener("change", ({ target }) => {
  document.getElementById("listing").classList.toggle("unfolded", target.checked);
});

let typing;
document.getElementById("filter").addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => filter(target.value), 150);
});

showDifferences();
follow();
