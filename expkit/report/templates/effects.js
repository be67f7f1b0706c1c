// Ranks the settings of one sweep or stage by the share of a metric's variance that each explains by itself.
const MOST_LEVELS = 6;
const RANGES = 4;

// Returns the runs by their value of a setting. The many numbers of a search are put into ranges of equally many runs.
function levelsOf(runs, key) {
  const levels = Map.groupBy(runs, (run) => run.settings[key]);
  const isGrid = levels.size <= MOST_LEVELS || new Set(runs.map((run) => run.group)).size >= 2 * levels.size;
  if (isGrid || runs.some((run) => run.numbers[key] === null)) return [...levels];
  const numbers = runs.map((run) => run.numbers[key]).sort((a, b) => a - b);
  const ranges = Map.groupBy(runs, (run) => Math.floor((RANGES * numbers.indexOf(run.numbers[key])) / numbers.length));
  return [...ranges.values()].map((own) => {
    const ends = [Math.min, Math.max].map((extreme) => brief(extreme(...own.map((run) => run.numbers[key]))));
    return [[...new Set(ends)].join(" to "), own];
  });
}

function effectOf(runs, key, metric) {
  const values = (own) => own.map((run) => run.last[metric]);
  const levels = levelsOf(runs, key).map(([name, own]) => ({ name, size: own.length, mean: average(values(own)) }));
  if (levels.length < 2) return [];
  const [mean, total] = [average(values(runs)), variance(values(runs)) * (runs.length - 1)];
  const between = sum(levels.map((level) => level.size * (level.mean - mean) ** 2));
  // Kelley's epsilon squared takes off what so many levels would explain by chance.
  const chance = runs.length > levels.length ? ((levels.length - 1) * (total - between)) / (runs.length - levels.length) : 0;
  levels.sort((a, b) => b.mean - a.mean);
  return [{ key, share: total ? Math.max(0, between - chance) / total : 0, high: levels[0], low: levels.at(-1) }];
}

function rankEffects(passing, metric) {
  const runs = passing.filter((run) => run.final[metric] && run.last[metric] !== null);
  const effects = data.axes.flatMap((key) => effectOf(runs.filter((run) => run.settings[key] !== null), key, metric));
  const rows = effects.sort((a, b) => b.share - a.share).map(({ key, share, high, low }) => {
    const ends = [high, low].map((level) => `${brief(level.mean)} at ${level.name}`);
    const row = tableRow([data.settings[key], `${Math.round(100 * share)}%`, ...ends]);
    row.cells[1].style.background = `linear-gradient(to right, #cfe0fa ${100 * share}%, transparent 0)`;
    return row;
  });
  byId("ranked").tBodies[0].replaceChildren(...(rows.length ? rows : [tableRow(["No setting varies among final values.", "", "", ""])]));
}
