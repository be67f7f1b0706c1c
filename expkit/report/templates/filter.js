// Terms are joined by spaces, which bind closer than "or". A term is a word, or a key, an operator and alternatives.
const TERM = /([^\s<>=!]+)\s*(<=|>=|!=|==|=|<|>)\s*((?:"[^"]*"|'[^']*'|[^\s"'])*)|"[^"]*"|\S+/g;
const ORDERINGS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2").toLowerCase();
const asNumber = (text) => (text.trim() === "" ? NaN : Number(text));

const FIELDS = [
  ["run", "run", (run) => run.name],
  ["status", "run", (run) => run.status],
  ["step", "run", (run) => run.step],
  ["stage", "run", (run) => stageOf(run) ?? sweepOf(run)],
  ["study", "run", studyOf],
  ["sweep", "run", sweepOf],
  ...data.settings.map((key, place) => [key, "setting", (run) => run.settings[place]]),
  ...data.metrics.map((key, place) => [key, data.scores.includes(key) ? "score" : "log", (run) => (run.final[place] ? run.last[place] : null)]),
  ...data.shared.map(([key, value]) => [key, "shared", (run) => (data.texts[run.details.keys].includes(key) ? value : null)]),
].map(([key, kind, read]) => ({ key, kind, read }));

// A key may be shortened to an ending, as in "temperature". Without a set, a metric is that of the main set.
// Visible columns come first, and training logs last, since they have the names of settings and scores.
function fieldsFor(name, visible) {
  const lower = name.toLowerCase();
  const endsIn = (key, marks) => [...marks].some((mark) => key.toLowerCase().endsWith(mark + lower));
  const isWhole = ({ key, kind }) => key === name && (kind !== "log" || key.includes("/"));
  const tests = [
    ({ key }) => [lower, `eval/${lower}`].includes(key.toLowerCase()),
    ({ key }) => key.startsWith("eval/") && endsIn(key, "_"),
    ({ key }) => !key.includes(":") && endsIn(key, "./"),
    ({ key }) => endsIn(key, "./:_"),
  ];
  const main = FIELDS.filter(({ kind }) => kind !== "log");
  const shown = main.filter(({ key }) => visible.includes(key));
  for (const pool of [FIELDS.filter(isWhole), shown, main, FIELDS]) {
    const found = tests.map((test) => pool.filter(test)).find((own) => own.length);
    if (!found) continue;
    const keys = [...new Set(found.map(({ key }) => key))];
    if (keys.length > 1 && pool !== shown && found[0].kind !== "score") throw new Error(`"${name}" could be ${keys.slice(0, 4).join(" or ")}`);
    // A stage that does not sweep a macro still has the setting that the macro stands for.
    const isMacro = found[0].kind === "setting" && !found[0].key.includes(".") && data.runs.some((run) => found[0].read(run) === null);
    const settings = isMacro ? main.filter(({ key }) => !key.includes(":") && endsIn(key, ".")) : [];
    return [found[0], ...(settings.length === 1 ? settings : [])];
  }
  throw new Error(`There is no setting or metric "${name}"`);
}

function equals(value, wanted) {
  const own = unquoted(String(value));
  if (!Number.isNaN(asNumber(wanted))) return asNumber(own) === asNumber(wanted);
  return own === wanted || (own.startsWith("@") && own.endsWith(`.${wanted}`));
}

function term([whole, name, operator, values], visible, used) {
  const choices = (name ? values : whole).split("|").map(unquoted);
  if (!name) {
    const has = (run, word) =>
      Number.isNaN(asNumber(word))
        ? [run.name, run.status, ...run.settings, ...(run.tags ?? []), ...(run.notes ?? [])].join(" ").toLowerCase().includes(word)
        : run.numbers.includes(asNumber(word));
    return (run) => choices.some((word) => has(run, word));
  }
  if (data.runs.some((run) => run.name === whole)) return (run) => run.name === whole;
  if (/^(tags?|notes?)$/i.test(name) && data.runs.some((run) => run.tags) && !ORDERINGS[operator]) {
    const isTag = /^t/i.test(name);
    used.add(isTag ? "tags" : "note");
    const has = (run, wanted) => ((isTag ? run.tags : run.notes) ?? []).some((own) => (isTag ? own.toLowerCase() === wanted : own.toLowerCase().includes(wanted)));
    return (run) => choices.some((wanted) => has(run, wanted)) !== (operator === "!=");
  }
  const fields = fieldsFor(name, visible);
  used.add(fields.map(({ key }) => key).join(", or else "));
  const read = (run) => fields.map((own) => own.read(run)).find((value) => value !== null) ?? null;
  const ordering = ORDERINGS[operator];
  if (ordering && Number.isNaN(asNumber(values))) throw new Error(`${name} ${operator} needs a number`);
  return (run) => {
    const value = read(run);
    if (value === null) return false;
    if (ordering) return ordering(asNumber(String(value)), asNumber(values));
    return choices.some((wanted) => equals(value, wanted)) !== (operator === "!=");
  };
}

// Returns a test of runs and adds the keys that it reads to `used`, or throws an error that says what is wrong with the text.
function parseFilter(text, visible, used) {
  const clauses = [[]];
  for (const match of text.matchAll(TERM)) {
    const word = match[0].toLowerCase();
    if (word === "or") clauses.push([]);
    else if (word !== "and") clauses.at(-1).push(term(match, visible, used));
  }
  const written = clauses.filter((terms) => terms.length);
  return (run) => !written.length || written.some((terms) => terms.every((test) => test(run)));
}

// Returns a filter that works on these very runs.
function exampleFilter() {
  const run = data.runs[0];
  const key = data.axes.find((own) => /^[\w.@+-]{1,12}$/.test(run.settings[own] ?? "") && /^[\w.:/]+$/.test(data.settings[own]));
  const setting = key === undefined ? [] : [`${data.settings[key]}=${run.settings[key]}`];
  const score = typeof run.last[0] === "number" && /^[\w.:/]+$/.test(data.metrics[0]) ? [`${data.metrics[0]}>${Number((run.last[0] - Math.abs(run.last[0]) / 10).toPrecision(2))}`] : [];
  return [...setting, ...score, ...(setting.length + score.length ? ["or"] : []), "status=failed"].join(" ");
}
