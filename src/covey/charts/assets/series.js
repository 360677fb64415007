// From the lines of metrics.jsonl and timeline.jsonl to what is drawn.

/** A line that a crash has torn is passed over. */
export function parseLines(text) {
  return text.split("\n").flatMap((line) => {
    try {
      const parsed = JSON.parse(line);
      return parsed && typeof parsed === "object" ? [parsed] : [];
    } catch {
      return [];
    }
  });
}

/** Give each line its round counted over all loops, or null if it lies outside any round. */
function turnsOf(lines) {
  const lengths = new Map();
  for (const { loop = 1, round } of lines) lengths.set(loop, Math.max(lengths.get(loop) ?? 0, round ?? 0));
  const starts = new Map();
  let total = 0;
  for (const loop of [...lengths.keys()].sort((one, other) => one - other)) {
    starts.set(loop, total);
    total += lengths.get(loop);
  }
  return lines.map(({ loop = 1, round }) => (round == null ? null : starts.get(loop) + round));
}

function* leaves(table, prefix = "") {
  for (const [name, value] of Object.entries(table)) {
    if (value && typeof value === "object" && !Array.isArray(value)) yield* leaves(value, `${prefix}${name}.`);
    else yield [prefix + name, value];
  }
}

/** `curves` maps each number's name to {x, y}. `others` has the last of whatever makes no curve. */
export function metricsOf(lines) {
  return curvesOf(lines.map(({ round, loop, ...metrics }) => metrics), turnsOf(lines));
}

/** The same for an elastic job, whose lines have a step in place of a round. */
export function metricsByStep(lines) {
  return curvesOf(lines.map(({ step, ...metrics }) => metrics), lines.map(({ step }) => step));
}

function curvesOf(lines, turns) {
  const [curves, others] = [new Map(), new Map()];
  lines.forEach((metrics, at) => {
    for (const [name, value] of leaves(metrics)) {
      if (turns[at] == null || !(value === null || typeof value === "number")) {
        others.set(name, value);
        continue;
      }
      if (!curves.has(name)) curves.set(name, { x: [], y: [] });
      const { x, y } = curves.get(name);
      if (x.at(-1) >= turns[at]) continue;
      x.push(turns[at]);
      y.push(value);
    }
  });
  for (const [name, { y }] of curves) {
    if (y.some((value) => value !== null)) continue;
    curves.delete(name);
    if (!others.has(name)) others.set(name, "NaN, infinite or None");
  }
  return { curves, others };
}

/** The timeline by round, in order: {turn, name, exchanges}. Of an exchange that was played again, the last try. */
export function roundsOf(given) {
  const lines = given.filter((line) => line.format && Array.isArray(line.refusals)); // the file may be the app's own
  const [rounds, turns] = [new Map(), turnsOf(lines)];
  lines.forEach((line, at) => {
    const key = `${line.loop} ${line.round}`;
    if (!rounds.has(key)) rounds.set(key, { turn: turns[at], name: roundName(line), tries: new Map(), ...line });
    rounds.get(key).tries.set(`${line.call} ${line.task}`, line);
  });
  const order = (round) => round.round || Infinity; // what lies outside a loop's rounds comes after them
  return [...rounds.values()]
    .sort((one, other) => one.loop - other.loop || order(one) - order(other))
    .map(({ turn, round, name, tries }) => ({ turn: round ? turn : null, name, exchanges: [...tries.values()] }));
}

export function roundName({ loop, round }) {
  if (!round) return loop ? `After loop ${loop}` : "Before the rounds";
  return loop > 1 ? `Round ${round} of loop ${loop}` : `Round ${round}`;
}
