const COLOURS = ["#2a62c9", "#e8770e", "#1f9d6b", "#c93a6e", "#7d55c7", "#1ba3c4", "#8c613c", "#b8a000"];
const GREY = "#c3cad4";

// Plotly reads tags and entities in any text that it is given.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Plotly's own labels on a log axis are bare digits, so that 0.002 and 0.02 both read "2".
function logTicks(values) {
  const positive = values.filter((value) => value > 0);
  if (!positive.length) return {};
  const [low, high] = [Math.min, Math.max].map((extreme) => positive.reduce((a, b) => extreme(a, b)));
  const decades = Math.log10(high / low);
  if (decades < 0.7) return { tickformat: "~g" };
  const stride = Math.ceil(decades / 8);
  const tickvals = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.ceil(Math.log10(high)); power += stride) {
    for (const digit of decades < 3 ? [1, 2, 5] : [1]) tickvals.push(Number(`${digit}e${power}`));
  }
  const text = (value) => (value < 1e-4 || value >= 1e6 ? value.toExponential() : String(value));
  return { tickvals, ticktext: tickvals.map(text) };
}

// On the page the legend stands below the plots, so a saved plot gets one of its own, and each setting's mean.
function saveButton(format) {
  const click = (plot) => {
    const traces = [...plot.data, ...plot.means()];
    const layout = { ...structuredClone(plot.layout), showlegend: traces.some((trace) => trace.name) };
    const filename = layout.yaxis.title.text.replace(/\W+/g, "_");
    Plotly.downloadImage({ data: traces, layout }, { format, filename, width: 900, height: 450 });
  };
  return { name: `Save as ${format.toUpperCase()}`, icon: Plotly.Icons[format === "svg" ? "disk" : "camera"], click };
}

// A plot with a `data-zoom` keeps its ranges under that name in the address.
function zoomOf(plot) {
  const ends = (view.get(plot.dataset.zoom) ?? "").split("~").map((text) => parseFloat(text));
  const range = (own) => (own.length === 2 && own.every(Number.isFinite) ? { range: own, autorange: false } : { autorange: true });
  return [range(ends.slice(0, 2)), range(ends.slice(2))];
}

function noteZoom(plot, event) {
  if (!Object.keys(event).some((key) => key.includes("range"))) return;
  const ends = [plot.layout.xaxis, plot.layout.yaxis].flatMap((axis) => (axis.autorange ? ["", ""] : axis.range.map((end) => Number(end.toPrecision(6)))));
  setView(plot.dataset.zoom, ends.some((end) => end !== "") && ends.join("~"));
}

function draw(plot, traces, xaxis, yaxis, means = () => []) {
  const [xZoom, yZoom] = zoomOf(plot);
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 48, r: 12, t: 12, b: 40 },
    font: { family: "system-ui, sans-serif", color: "#5f6b7a" },
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, ...xaxis, ...xZoom },
    yaxis: { ...axis, ...yaxis, ...yZoom },
  };
  // Only buttons that work offline.
  const modeBarButtons = [[saveButton("svg"), saveButton("png"), "zoom2d", "pan2d", "autoScale2d"]];
  const isNew = !plot.data;
  plot.means = means;
  Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, doubleClick: "autosize", modeBarButtons });
  if (isNew && plot.dataset.zoom) plot.on("plotly_relayout", (event) => noteZoom(plot, event));
}

// Returns the coloured settings that have several final runs, each with those runs.
function repeated(runs, colour, metric) {
  const groups = Map.groupBy(runs.filter((run) => colour(run) !== GREY), (run) => run.group);
  return [...groups.values()].map((own) => counted(own, metric)).filter((own) => own.length > 1);
}

// Thinned curves have steps of their own, so a value between two is interpolated.
function valueAt({ x, y }, step) {
  const next = x.findIndex((own) => own >= step);
  if (x[next] === step) return y[next];
  if (next < 1 || y[next] === null || y[next - 1] === null) return null;
  return y[next - 1] + ((y[next] - y[next - 1]) * (step - x[next - 1])) / (x[next] - x[next - 1]);
}

function bands(runs, colour, metric) {
  return repeated(runs, colour, metric).flatMap((own) => {
    const steps = own[0].curves[metric].x.map((step) => [step, own.map((run) => valueAt(run.curves[metric], step))]);
    const whole = steps.filter(([, values]) => !values.includes(null));
    const x = whole.map(([step]) => step);
    const edge = (sign) => whole.map(([, values]) => average(values) + sign * Math.sqrt(variance(values)));
    const [color, name] = [colour(own[0]), `${plain(data.groups[own[0].group])}, mean ± deviation of ${own.length}`];
    if (x.length === 1) return [{ x, y: edge(0), name, mode: "markers", marker: { color, size: 11 }, error_y: { array: [edge(1)[0] - edge(0)[0]], color } }];
    const outline = { x: [...x, ...x.toReversed()], y: [...edge(1), ...edge(-1).reverse()] };
    const band = { ...outline, mode: "lines", fill: "toself", fillcolor: color, opacity: 0.2, line: { width: 0 }, showlegend: false, hoverinfo: "skip" };
    return [band, { x, y: edge(0), name, mode: "lines", line: { color, width: 3.5 } }];
  });
}

// One trace for each colour, with gaps between its runs: a thousand traces would take seconds.
function drawCurves(panel, { runs, colour, legend }) {
  const metric = panel.querySelector("select").value;
  const traces = new Map();
  for (const run of runs.filter((run) => run.curves[metric])) {
    const { x, y } = run.curves[metric];
    const mode = x.length > 1 ? "lines" : "markers";
    const key = colour(run) + mode;
    if (!traces.has(key)) {
      const line = { color: colour(run), width: colour(run) === GREY ? 1 : 1.8 };
      const hovertemplate = "%{text}<br>step %{x:d}: %{y}<extra></extra>";
      const name = plain(legend.get(line.color));
      traces.set(key, { x: [], y: [], text: [], name, mode, line, marker: { color: line.color }, hovertemplate });
    }
    const trace = traces.get(key);
    trace.x.push(...x, null);
    trace.y.push(...y, null);
    trace.text.push(...Array(x.length + 1).fill(plain(run.name)));
  }
  const greyFirst = [...traces.values()].sort((a, b) => (b.line.color === GREY) - (a.line.color === GREY));
  const isLog = panel.querySelector("input").checked;
  const values = isLog ? greyFirst.flatMap((trace) => trace.y).filter((value) => value !== null) : [];
  const omitted = values.filter((value) => value <= 0).length;
  panel.querySelector(".omitted").textContent = omitted ? `${omitted} value(s) of 0 or less are not shown` : "";
  const yaxis = { title: { text: plain(data.metrics[metric]) }, type: isLog ? "log" : "linear", ...logTicks(values) };
  const means = () => bands(runs, colour, metric);
  const [shown, saved] = view.has("means") ? [[...greyFirst, ...means()], () => []] : [greyFirst, means];
  draw(panel.querySelector(".plot"), shown, { title: { text: "step" }, type: "linear" }, yaxis, saved);
}

function drawEffects({ runs: plotted, passing, colour }) {
  if (!byId("effects")) return;
  const metric = byId("effect").value;
  const inSweep = (run) => run.sweep === sweeps[byId("stage").value];
  rankEffects(passing.filter(inSweep), metric);
  all("#effects .plot").forEach((plot, place) => {
    const key = data.axes[place];
    plot.hidden = new Set(data.runs.filter(inSweep).map((run) => run.settings[key])).size < 2;
    if (plot.hidden) return;
    const runs = plotted.filter((run) => inSweep(run) && run.last[metric] !== null && run.settings[key] !== null);
    runs.sort((a, b) => (colour(b) === GREY) - (colour(a) === GREY));
    const isNumeric = runs.every((run) => run.numbers[key] !== null);
    const x = runs.map((run) => (isNumeric ? run.numbers[key] : plain(run.settings[key])));
    const values = [...new Set(x)].sort(isNumeric ? (a, b) => a - b : collator.compare);
    const isWide = values[0] > 0 && values.at(-1) >= 30 * values[0];
    const ticks = values.length <= 8 ? { tickvals: values, ticktext: values.map(String) } : isWide ? logTicks(values) : {};
    const xaxis = isNumeric
      ? { type: isWide ? "log" : "linear", ...ticks }
      : { type: "category", categoryarray: values };
    const trace = {
      x,
      y: runs.map((run) => run.last[metric]),
      text: runs.map((run) => `${plain(run.name)} (${run.status})`),
      mode: "markers",
      showlegend: false,
      marker: {
        size: runs.length > 100 ? 6 : 10,
        opacity: 0.85,
        color: runs.map(colour),
        symbol: runs.map((run) => (run.final[metric] ? "circle" : "circle-open")),
      },
      hovertemplate: "%{text}<br>%{y}<extra></extra>",
    };
    const means = () =>
      repeated(runs, colour, metric).map((own) => {
        const [scores, color] = [own.map((run) => run.last[metric]), colour(own[0])];
        const name = `${plain(data.groups[own[0].group])}, mean ± deviation of ${own.length}`;
        const point = { x: [x[runs.indexOf(own[0])]], y: [average(scores)], error_y: { array: [Math.sqrt(variance(scores))], color } };
        return { ...point, name, mode: "markers", marker: { color, size: 12, symbol: "diamond" } };
      });
    const yaxis = { type: "linear", title: { text: plain(data.metrics[metric]) } };
    draw(plot, [trace], { ...xaxis, title: { text: plain(data.settings[key]) } }, yaxis, means);
  });
}
