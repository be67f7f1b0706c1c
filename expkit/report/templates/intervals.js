// The interval of any two settings' difference, as report/intervals.py computes it.
const { chooser } = data;
const draws = new Map(chooser.draws.map(([group, metric, ...rest]) => [`${group} ${metric}`, rest]));
const isFold = (key) => key.endsWith(chooser.keys.fold);
const unitOf = (key) => `${key.slice(0, Math.max(0, key.lastIndexOf(":")))} ${isFold(key) ? "folds" : "seeds"}`.trim();
const moreSeeds = (count) => `${count} more seed${count > 1 ? "s" : ""}`;

function drawOf(group, metric) {
  if (!draws.has(`${group} ${metric}`)) return null;
  const [packed, unit, noise, units, about] = draws.get(`${group} ${metric}`);
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return { influence: [...new Int16Array(bytes.buffer)].map((value) => value * unit), noise, units, about };
}

function quantile(freedom) {
  const place = Math.min(200 / freedom, 200);
  const below = Math.min(Math.floor(place), 199);
  const [low, high] = chooser.quantiles.slice(below, below + 2);
  return low * (high / low) ** (place - below);
}

function levelMeans(side, key) {
  const levels = Map.groupBy(side, ({ repeat }) => repeat.get(key));
  return new Map([...levels].map(([level, runs]) => [level, average(runs.map(({ value }) => value))]));
}

function samplesOver(key, sides, compared) {
  let samples = sides.map((side) => [...side.values()]);
  const levels = new Set(sides.flatMap((side) => [...side.keys()]));
  let method = `over ${levels.size} ${unitOf(key)}${compared > 1 ? " of one side" : ""}`;
  if (sides.length > 1 && sides.every((side) => side.size === levels.size)) {
    samples = [[...levels].map((level) => sides[0].get(level) - sides[1].get(level))];
    method = `paired over ${levels.size} ${unitOf(key)}`;
  } else if (sides.length > 1) {
    method = `unpaired, ${sides[0].size} and ${sides[1].size} ${unitOf(key)}`;
  }
  const overlap = isFold(key) ? 1 / (levels.size - 1) : 0;
  return { key, method, samples: samples.map((own) => [variance(own), own.length, overlap]) };
}

function tMargin(samples, more) {
  const parts = samples.map(([spread, size, overlap]) => spread * (1 / (size + more) + overlap));
  const spread = sum(parts.map((part, place) => part ** 2 / (samples[place][1] + more - 1)));
  return spread ? quantile(sum(parts) ** 2 / spread) * Math.sqrt(sum(parts)) : 0;
}

function drawingMargin(drawn, shareOfNoise) {
  if (!drawn.length) return 0;
  let spread = sum(drawn[0].influence.map((own, place) => (own - (drawn[1]?.influence[place] ?? 0)) ** 2));
  spread -= (1 - shareOfNoise) * Math.min(spread, sum(drawn.map(({ noise }) => noise)));
  const units = Math.max(2, Math.min(...drawn.map((own) => own.units)));
  return quantile(units - 1) * Math.sqrt((spread * units) / (units - 1));
}

function outlookOf(size, margin) {
  if (size > margin(0)) return "The interval excludes zero.";
  const open = "The interval includes zero.";
  const floor = margin(Infinity);
  if (size <= floor) return `${open} No number of seeds would settle it${floor ? " on so few examples" : ""}.`;
  for (let more = 1; more <= chooser.keys.mostSeeds; more++) {
    if (size > margin(more)) return `${open} About ${moreSeeds(more)} could settle it.`;
  }
  return `${open} It would take over ${chooser.keys.mostSeeds} more seeds to settle it.`;
}

// Takes one group for the interval of its own mean, or two for their difference.
function interval(groups, name) {
  const metric = data.metrics.indexOf(name);
  const sides = groups.map((group) =>
    counted(runsOfGroups.get(group), metric).map((run) => ({ repeat: new Map(data.texts[run.repeat]), value: run.last[metric] })),
  );
  if (sides.some((side) => !side.length)) return { method: "no final value" };
  if (sides.flat().some(({ value }) => value === null)) return { method: "a run ended on a value that is not finite" };
  const [first, second = 0] = sides.map((side) => average(side.map(({ value }) => value)));
  const [mean, isPair] = [first - second, sides.length > 1];
  const rank = (key) => `${Number(!key.includes(":"))}${Number(key === chooser.keys.seed)}${key}`;
  const keys = [...new Set(sides.flat().flatMap(({ repeat }) => [...repeat.keys()]))].sort((a, b) => (rank(a) < rank(b) ? -1 : 1));
  const varied = keys.flatMap((key) => {
    const varying = sides.map((side) => levelMeans(side, key)).filter((means) => means.size > 1);
    return varying.length ? [samplesOver(key, varying, sides.length)] : [];
  });
  const found = groups.map((group) => drawOf(group, name));
  const drawn = found.includes(null) ? [] : found;
  const examples = drawn.length ? [`${isPair ? "paired " : ""}over ${drawn[0].about}`] : [];
  const runs = Math.min(...sides.map((side) => side.length));
  const { fewest } = chooser.keys;
  if (runs < fewest) {
    const unit = varied.length < 2 ? unitOf(varied[0]?.key ?? "") : "runs";
    const counts = `${sides.map((side) => side.length).join(" and ")}, of ${fewest} needed`;
    if (!drawn.length) return { mean, method: `too few ${unit} for an interval: ${counts}` };
    const method = `${examples[0]}, for these weights only; too few ${unit}: ${counts}`;
    return { mean, margin: drawingMargin(drawn, 1), method, outlook: isPair ? `Open. It takes at least ${moreSeeds(fewest - runs)}.` : "" };
  }
  const margin = (more) =>
    Math.hypot(...varied.map(({ key, samples }) => tMargin(samples, isFold(key) ? 0 : more)), drawingMargin(drawn, runs / (runs + more)));
  const methods = [...varied.map(({ method }) => method), ...examples];
  if (groups.some((group) => chooser.oneParent.includes(group))) methods.push("the parent run is held fixed");
  if (!drawn.length && !chooser.byFolds.includes(name)) methods.push("the examples are held fixed");
  return { mean, margin: margin(0), method: methods.join("; "), outlook: isPair ? outlookOf(Math.abs(mean), margin) : "" };
}

function showChosenPair() {
  const [first, second, place] = all("#chooser select").map((select) => Number(select.value));
  const [name, , scale, decimals] = chooser.metrics[place];
  const row = (title, groups) => {
    const { mean, margin, method, outlook = "" } = interval(groups, name);
    const text = (value) => (groups[1] !== undefined && value >= 0 ? "+" : "") + (scale * value).toFixed(decimals);
    const bounds = margin === undefined ? "" : `${text(mean - margin)} to ${text(mean + margin)}`;
    return tableRow([title, mean === undefined ? "" : text(mean), bounds, method, outlook]);
  };
  const others = first === second ? [] : [row(data.groups[second], [second]), row("difference", [first, second])];
  byId("chosen").tBodies[0].replaceChildren(row(data.groups[first], [first]), ...others);
}
