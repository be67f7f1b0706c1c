function savable(title, name, header, rows) {
  const head = element("thead", {}, tableRow(header, "th"));
  const table = element("table", {}, head, element("tbody", {}, ...rows.map((row) => tableRow(row))));
  const save = element("button", { type: "button", onclick: () => saveTable(table, name) }, "Save as CSV");
  const bar = element("div", { className: "bar below" }, element("h2", {}, title), save);
  return element("div", { className: name }, bar, element("div", { className: "scroll" }, table));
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
function confusion({ names, counts }) {
  const head = element("tr", {}, ...["label \\ prediction", ...names].map((name) => element("th", {}, name)));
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

function attachment({ name, href, src, rows, cut, matrix }) {
  const link = element("a", { href }, name);
  if (matrix) return element("figure", {}, confusion(matrix), element("figcaption", {}, link));
  if (rows?.length) {
    return savable(element("span", {}, link, cut ? " (its beginning)" : ""), "detail", rows[0], rows.slice(1));
  }
  const picture = name.endsWith(".png") ? [element("img", { src: src ?? href, alt: name })] : [];
  return element("figure", {}, ...picture, element("figcaption", {}, link));
}

// `open` shows another run, or none.
function describe(run, open) {
  const { keys, attempts = [], notes = [], error, log, files = [] } = run.details;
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
    ...lineage(run, open),
    ...files.map(attachment),
    savable("Attempts", "attempts", ["status", "started", "ended", "steps", "commit", "changed"], attempts),
    savable("Config", "config", ["setting", "value"], config),
  ];
}
