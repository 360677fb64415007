// A chart for each metric, of one run or of several, and the privacy that a run has spent.

import { count, Facts, html, Note, number, Section, useState } from "./base.js";
import { Plot } from "./plot.js";

const MOST_CHARTS = 12;
const MOST_CHARACTERS = 300;
const PRIVACY = ["epsilon", "noise_multiplier", "clip"];

/** `runs` are {name, colour, curves}. `skip` names metrics that are shown elsewhere, and `along` the x axis. */
export function Curves({ runs, skip = [], along = "round", children }) {
  const [filter, setFilter] = useState("");
  const all = [...new Set(runs.flatMap((run) => [...run.curves.keys()]))].filter((name) => !skip.includes(name));
  const names = all.filter((name) => name.toLowerCase().includes(filter.toLowerCase()));
  const linesOf = (metric) =>
    runs.filter((run) => run.curves.has(metric)).map(({ curves, ...run }) => ({ ...run, ...curves.get(metric) }));
  const tools = all.length > MOST_CHARTS && html`<input type="search" aria-label="Find a metric"
    placeholder="Find a metric" onInput=${(event) => setFilter(event.target.value)} />`;
  return html`<${Section} title="Metrics" tools=${tools}>
    ${!all.length && html`<${Note}>No round has logged a number. An app does so with run.log(loss=...).<//>`}
    <div class="charts">
      ${names.slice(0, MOST_CHARTS).map((name) =>
        html`<${Plot} key=${name} title=${name} along=${along} lines=${linesOf(name)} />`)}
    </div>
    ${all.length > MOST_CHARTS &&
      html`<${Note}>${Math.min(names.length, MOST_CHARTS)} of ${count(all.length)} metrics are shown.<//>`}
    ${children}
  <//>`;
}

/** One run's. `metrics` is what `metricsOf` gives. `spent` is the ledger's {epsilon, delta}, where that is at hand. */
export function Metrics({ metrics: { curves, others }, spent }) {
  const logged = curves.get("epsilon")?.y.at(-1) ?? others.get("epsilon");
  const hasNoise = curves.has("noise_multiplier") || others.has("noise_multiplier");
  const why = spent?.why ?? others.get("no_epsilon");
  const isPrivate = Boolean(spent || why) || (typeof logged === "number" && hasNoise);
  const shown = (value) => (typeof value === "number" ? number(value) : brief(value));
  const rest = [...others]
    .filter(([name]) => !(why && ["epsilon", "no_epsilon"].includes(name)))
    .slice(0, 100)
    .map(([name, value]) => [name, shown(value)]);
  return html`<${Curves} runs=${[{ name: "", curves }]} skip=${isPrivate ? PRIVACY : []}>
      ${rest.length > 0 && html`<h3>Also logged, most recently</h3><${Facts} pairs=${rest} />`}
    <//>
    ${isPrivate && html`<${Privacy} curves=${curves} others=${others} spent=${spent} why=${why} />`}`;
}

/** `why` says why the run has no epsilon, if it has none. */
function Privacy({ curves, others, spent, why }) {
  if (why) return html`<${Section} title="Privacy spent"><${Note}>There is no epsilon: ${brief(why)}.<//><//>`;
  const last = (name) => spent?.[name] ?? others.get(name) ?? curves.get(name)?.y.at(-1);
  const shown = (name) => (last(name) == null ? null : number(last(name)));
  const [epsilon, noise, clip] = PRIVACY.map(shown);
  const delta = spent ? shown("delta") : null;
  // An app's own figure may cover one round only, so just the ledger's is called what was spent.
  return html`<${Section} title=${spent ? "Privacy spent" : "Privacy, as last logged"}>
    <${Facts} large pairs=${[["Epsilon", epsilon], ["Delta", delta], ["Noise multiplier", noise], ["Clip", clip]]} />
    <div class="charts">
      ${["epsilon", "clip"].filter((name) => curves.has(name)).map((name) =>
        html`<${Plot} key=${name} title=${name} along="round" fromZero lines=${[{ name: "", ...curves.get(name) }]} />`)}
    </div>
  <//>`;
}

function brief(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
}
