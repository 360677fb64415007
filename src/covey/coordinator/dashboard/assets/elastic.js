// How an elastic job has fared.

import { count, duration, Facts, html, Note, number, percent, Section, Table, Time, useMemo } from "../charts/base.js";
import { Curves } from "../charts/curves.js";
import { Plot } from "../charts/plot.js";
import { metricsByStep } from "../charts/series.js";
import { call, jobPath, moreLines, useLive } from "./api.js";
import { isLive } from "./parts.js";

const SETBACKS = ["restarted", "straggler", "preempted", "requeued", "left_out", "unreachable", "enlarged"];

const isLoss = ({ type, message }) => type === "replica_ended" && !/(has finished|was stopped)$/.test(message);

export function Elastic({ job, events }) {
  const { course, throughput, goodput, restarts, step, workers } = job.training;
  const [advice = []] = useLive(job.state, () => call(`${jobPath(job.id)}/advice`), false);
  const [began] = course[0] ?? [];
  const x = course.slice(1).map(([time]) => time - began);
  const rates = course.slice(1).map(([time, samples], at) => (samples - course[at][1]) / (time - course[at][0]));
  const setbacks = events.filter((event) => SETBACKS.includes(event.type) || isLoss(event));
  const marks = setbacks.filter((event) => event.type === "restarted" || isLoss(event))
    .map((event) => new Date(event.time) / 1000 - began);
  const plot = (title, y, isWhole) =>
    html`<${Plot} title=${title} along="time" showX=${duration} lines=${[{ name: "", x, y }]} marks=${marks} fromZero
      isWhole=${isWhole} />`;
  const facts = [
    ["Step", step ? count(step) : null],
    ["Samples a second", isLive(job) && rates.length ? number(rates.at(-1)) : null],
    ["Goodput", goodput == null ? null : percent(goodput)],
    ["Restarts", restarts],
    ["Nodes lost", events.filter(isLoss).length || null], // for which the others start again, uncounted
    ["Workers", workers],
  ];
  const sizes = [
    ["Workers", (one) => one.workers],
    ["Nodes", (one) => one.nodes],
    ["Samples a second", (one) => number(one.samples / one.seconds)],
    ["For", (one) => duration(one.seconds)],
  ];
  const causes = [
    ["When", (event) => html`<${Time} at=${event.time} />`, "tight"],
    ["What", (event) => event.type.replace("_", " "), "tight"],
    ["Cause", (event) => event.message, "lines"],
  ];
  return html`<${Section} title="Training">
      <${Facts} large pairs=${facts} />
      ${x.length ? html`<div class="charts">
          ${plot("Samples a second", rates)} ${plot("Workers", course.slice(1).map(([, , size]) => size), true)}
        </div>`
        : html`<${Note}>No step has been counted. Throughput comes from a script that uses elastic.State.<//>`}
      <${Table} label="Throughput by size" columns=${sizes} rows=${throughput} />
      ${advice.map((line) => html`<${Note}>Advice: ${line}<//>`)}
    <//>
    <${Logged} job=${job} />
    <${Section} title="Restarts and stragglers">
      <${Table} label="Restarts" columns=${causes} rows=${setbacks.toReversed()} size=${10} empty="None." />
    <//>`;
}

/** What the script has given to state.log. Each start of its workers may take lines back. */
function Logged({ job }) {
  const key = `${job.id} ${job.training.attempts} ${job.state}`;
  const [logged] = useLive(key, (had) => moreLines(job.id, "metrics.jsonl", had), isLive(job));
  const curves = useMemo(() => logged && metricsByStep(logged.lines).curves, [logged]);
  return curves?.size > 0 && html`<${Curves} runs=${[{ name: "", curves }]} along="step" />`;
}
