// Only a whole table can be saved, as `saved` if that is given.
function titled(title, name, table, saved = () => saveTable(table, name)) {
  const save = saved ? [element("button", { type: "button", onclick: saved }, "Save as CSV")] : [];
  const bar = element("div", { className: "bar below" }, element("h2", {}, title), ...save);
  return element("div", { className: name }, bar, element("div", { className: "scroll" }, table));
}

function tableOf(header, rows) {
  return element("table", {}, element("thead", {}, tableRow(header, "th")), element("tbody", {}, ...rows.map((row) => tableRow(row))));
}

function lineage(run, open) {
  const link = (other) => element("button", { className: "name", onclick: () => open(other) }, other.name);
  const lines = [];
  for (let own = run, seen = new Set(); own?.details.parent && !seen.has(own); ) {
    seen.add(own);
    const [place, about] = own.details.parent;
    own = data.runs[place];
    const source = own ? [link(own), element("span", { className: "hint" }, ` (${about})`)] : [about];
    lines.push(element("p", {}, lines.length ? "which started from " : "Started from ", ...source));
  }
  const children = data.runs.filter((other) => data.runs[other.details.parent?.[0]] === run);
  lines.push(...children.map((child) => element("p", {}, "Parent of ", link(child))));
  return lines.length ? [element("div", { className: "lineage" }, element("h2", {}, "Lineage"), ...lines)] : [];
}

// A row for each label. Its cells are shaded by their share of the row.
function confusion([, ...pairs]) {
  const names = [...new Set([...pairs.map(([label]) => label), ...pairs.map(([, guess]) => guess)])];
  const counts = names.map(() => names.map(() => 0));
  for (const [label, guess, count] of pairs) counts[names.indexOf(label)][names.indexOf(guess)] = Number(count);
  const head = element("tr", {}, ...["label \\ prediction", ...names].map((name) => element("th", {}, name || "(none)")));
  const body = counts.map((row, place) => {
    const total = row.reduce((sum, count) => sum + count, 0) || 1;
    const cells = row.map((count) => {
      const cell = element("td", {}, count ? String(count) : "");
      cell.style.background = `rgb(49 130 189 / ${(0.7 * count) / total})`;
      return cell;
    });
    return element("tr", {}, element("th", {}, names[place]), ...cells);
  });
  return element("table", { className: "confusion" }, head, ...body);
}

function mistake({ name, image, row, truth, predicted, probability, error }) {
  const cells = (row ?? []).map(([key, value]) => element("span", {}, `${key}: `, element("b", {}, value)));
  const shown = image?.startsWith("data:image/") ? element("img", { src: image, alt: name }) : element("p", { className: "row" }, ...cells);
  const lines = [`true: ${truth}`, `predicted: ${predicted}`, probability ? `probability ${probability}` : `error ${error}`];
  const caption = element("figcaption", {}, ...lines.map((line) => element("div", {}, line)), element("div", { className: "hint" }, name));
  return element("figure", {}, shown, caption);
}

// What is not inside the page is only linked, since the page may be opened without its runs.
function attachment(folder, path, { src, rows, cut, matrix, mistakes } = {}) {
  const name = path.replace(/^details\//, "");
  const href = `${folder}/${path.toWellFormed().split("/").map(encodeURIComponent).join("/")}`;
  const link = element("a", { href }, name);
  const stem = name.split("/").at(-1).replace(/\.csv$/, "");
  if (mistakes) {
    const title = element("h2", { className: "below" }, `Most confident mistakes on ${name.split("/")[1]}`);
    return element("div", {}, title, element("div", { className: "mistakes" }, ...(mistakes.length ? mistakes.map(mistake) : ["There is none."])));
  }
  if (matrix) return titled(link, "matrix", confusion(matrix), () => saveRows(matrix, stem));
  if (rows?.length) {
    const title = element("span", {}, link, cut ? " (its beginning; the link has all of it)" : "");
    return titled(title, "detail", tableOf(rows[0], rows.slice(1)), cut ? null : () => saveRows(rows, stem));
  }
  return element("figure", {}, ...(src ? [element("img", { src, alt: name })] : []), element("figcaption", {}, link));
}

// A row for each score, and a column for each evaluation set.
function headline(run) {
  const scores = data.metrics.flatMap((key, place) => {
    const slash = key.indexOf("/");
    if (!run.curves[place] || slash < 0 || key.startsWith("train/")) return [];
    const text = run.last[place] === null ? "NaN" : brief(run.last[place]);
    return [{ set: key.slice(0, slash), name: key.slice(slash + 1), text: run.final[place] ? text : `(${text})` }];
  });
  const sets = [...new Set(scores.map(({ set }) => set))].slice(0, 8);
  const rows = [...Map.groupBy(scores, ({ name }) => name)].map(([name, own]) => [name, ...sets.map((set) => own.find((score) => score.set === set)?.text ?? "")]);
  return rows.length ? [titled("Scores", "scores", tableOf(["score", ...sets], rows))] : [];
}

// Call it once the run's description is on the page.
function drawDiagnostics(run) {
  const curves = embedded.get(run.name)?.curves ?? [];
  const titles = { roc: ["false positive rate", "true positive rate"], calibration: ["predicted probability", "observed frequency"] };
  for (const plot of all("#run .plot")) {
    const { kind } = plot.dataset;
    const traces = curves.map((own, place) => {
      const [x, y, counts] = own[kind];
      const text = counts?.map((count) => `${count} predictions`);
      return { x, y, text, name: plain(own.name), mode: counts ? "lines+markers" : "lines", line: { color: COLOURS[place % COLOURS.length] } };
    });
    const diagonal = { x: [0, 1], y: [0, 1], mode: "lines", line: { color: GREY, dash: "dot", width: 1 }, showlegend: false, hoverinfo: "skip" };
    draw(plot, [diagonal, ...traces], ...titles[kind].map((text) => ({ title: { text } })));
  }
}

function diagnostics(run) {
  const curves = embedded.get(run.name)?.curves ?? [];
  if (!curves.length) return [];
  const panel = (kind, title) => {
    const plot = element("div", { className: "plot" });
    plot.dataset.kind = kind;
    return element("div", {}, element("h2", { className: "below" }, title), plot);
  };
  const legend = curves.map((own, place) => element("span", { style: `--colour: ${COLOURS[place % COLOURS.length]}` }, `${own.name} (${own.about})`));
  return [element("div", { className: "grid" }, panel("roc", "ROC curve"), panel("calibration", "Calibration")), element("p", { className: "legend" }, ...legend)];
}

// `open` shows another run, or none.
function describe(run, open) {
  const { keys, attempts = [], notes = [], error, log, files: [folder, listed] = [] } = run.details;
  const contents = embedded.get(run.name)?.files ?? [];
  const files = (data.texts[listed] ?? []).map((path, place) => attachment(folder, path, contents[place]));
  const advice = "This page has no room for this run's curves, mistakes and tables. --mode=report on its directory shows them.";
  const values = new Map([...data.shared, ...data.settings.map((key, place) => [key, run.settings[place]])]);
  const swept = data.settings.filter((key) => values.get(key) !== null && !data.texts[keys].includes(key));
  const config = [...swept, ...[...data.texts[keys]].sort()].map((key) => [key, values.get(key)]);
  const badge = element("span", { className: "badge" }, run.status);
  badge.dataset.status = run.status;
  const close = element("button", { className: "written", onclick: () => open(null) }, "Close");
  return [
    element("header", {}, element("h1", {}, run.name), badge, close),
    ...notes.map((note) => element("p", {}, note)),
    ...(error ? [element("pre", {}, data.texts[error[0]])] : []),
    ...(log ? [element("p", {}, "Its log is ", element("a", { href: log[1] }, log[0]))] : []),
    ...headline(run),
    ...diagnostics(run),
    ...lineage(run, open),
    ...(files.length && !contents.length ? [element("p", { className: "hint below" }, advice)] : []),
    ...files,
    titled("Attempts", "attempts", tableOf(["status", "started", "ended", "steps", "commit", "changed"], attempts)),
    titled("Config", "config", tableOf(["setting", "value"], config)),
  ];
}
