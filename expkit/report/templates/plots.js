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

// On the page the legend stands below the plots, so a saved plot gets one of its own.
function saveButton(format) {
  const click = (plot) => {
    const layout = { ...structuredClone(plot.layout), showlegend: plot.data.some((trace) => trace.name) };
    const filename = layout.yaxis.title.text.replace(/\W+/g, "_");
    Plotly.downloadImage({ data: plot.data, layout }, { format, filename, width: 900, height: 450 });
  };
  return { name: `Save as ${format.toUpperCase()}`, icon: Plotly.Icons[format === "svg" ? "disk" : "camera"], click };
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
  const modeBarButtons = [[saveButton("svg"), saveButton("png"), "zoom2d", "pan2d", "resetScale2d"]];
  Plotly.react(plot, traces, layout, { responsive: true, displaylogo: false, modeBarButtons });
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
  draw(panel.querySelector(".plot"), greyFirst, { title: { text: "step" }, type: "linear" }, yaxis);
}

function drawEffects({ runs: plotted, colour }) {
  all("#effects .plot").forEach((plot, place) => {
    const metric = document.querySelector("#effects select").value;
    const key = data.axes[place];
    const runs = plotted.filter((run) => run.last[metric] !== null && run.settings[key] !== null);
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
      marker: {
        size: runs.length > 100 ? 6 : 10,
        opacity: 0.85,
        color: runs.map(colour),
        symbol: runs.map((run) => (run.final[metric] ? "circle" : "circle-open")),
      },
      hovertemplate: "%{text}<br>%{y}<extra></extra>",
    };
    draw(plot, [trace], { ...xaxis, title: { text: plain(data.settings[key]) } }, { type: "linear", title: { text: plain(data.metrics[metric]) } });
  });
}
