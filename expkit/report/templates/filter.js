// Terms are joined by spaces, which bind closer than "or". A term is a word, or a key, an operator and alternatives.
const TERM = /([^\s<>=!]+)\s*(<=|>=|!=|==|=|<|>)\s*((?:"[^"]*"|'[^']*'|[^\s"'])*)|"[^"]*"|\S+/g;
const ORDERINGS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2").toLowerCase();
const asNumber = (text) => (text.trim() === "" ? NaN : Number(text));

const FIELDS = [
  ["run", (run) => run.name],
  ["status", (run) => run.status],
  ...data.settings.map((key, place) => [key, (run) => run.settings[place]]),
  ...data.metrics.map((key, place) => [key, (run) => (run.final[place] ? run.last[place] : null)]),
  ...data.shared.map(([key, value]) => [key, (run) => (data.texts[run.details.keys].includes(key) ? value : null)]),
];

// A key may be shortened to an ending, as in "temperature". Without a set, a metric is that of the main set.
function field(name) {
  const lower = name.toLowerCase();
  const tests = [
    (key) => key === name,
    (key) => key.toLowerCase() === lower || key.toLowerCase() === `eval/${lower}`,
    (key) => [".", "/", ":"].some((mark) => key.toLowerCase().endsWith(mark + lower)),
    (key) => key.toLowerCase().startsWith("eval/") && key.toLowerCase().endsWith(`_${lower}`),
    (key) => key.toLowerCase().endsWith(`_${lower}`),
  ];
  for (const test of tests) {
    const found = new Map(FIELDS.filter(([key]) => test(key)).reverse());
    if (found.size > 1) throw new Error(`"${name}" could be ${[...found.keys()].reverse().slice(0, 4).join(" or ")}`);
    if (found.size) return [...found.values()][0];
  }
  throw new Error(`There is no setting or metric "${name}"`);
}

function equals(value, wanted) {
  const own = unquoted(String(value));
  if (!Number.isNaN(asNumber(wanted))) return asNumber(own) === asNumber(wanted);
  return own === wanted || (own.startsWith("@") && own.endsWith(`.${wanted}`));
}

function term([whole, name, operator, values]) {
  const choices = (name ? values : whole).split("|").map(unquoted);
  if (!name) {
    const has = (run, word) =>
      Number.isNaN(asNumber(word))
        ? [run.name, run.status, ...run.settings].join(" ").toLowerCase().includes(word)
        : run.numbers.includes(asNumber(word));
    return (run) => choices.some((word) => has(run, word));
  }
  if (data.runs.some((run) => run.name === whole)) return (run) => run.name === whole;
  const read = field(name);
  const ordering = ORDERINGS[operator];
  if (ordering && Number.isNaN(asNumber(values))) throw new Error(`${name} ${operator} needs a number`);
  return (run) => {
    const value = read(run);
    if (value === null) return false;
    if (ordering) return ordering(asNumber(String(value)), asNumber(values));
    return choices.some((wanted) => equals(value, wanted)) !== (operator === "!=");
  };
}

// Returns a test of runs, or throws an error that says what is wrong with the text.
function parseFilter(text) {
  const clauses = [[]];
  for (const match of text.matchAll(TERM)) {
    const word = match[0].toLowerCase();
    if (word === "or") clauses.push([]);
    else if (word !== "and") clauses.at(-1).push(term(match));
  }
  const written = clauses.filter((terms) => terms.length);
  return (run) => !written.length || written.some((terms) => terms.every((test) => test(run)));
}
