// How long each round's clients took, and whose updates were refused.

import { Bars, count, duration, html, Note, Section, Stepper, Table, useChoice, useMemo } from "./base.js";
import { Plot } from "./plot.js";

const STRAGGLER_FACTOR = 2;
const LEAST_LAG_SECONDS = 0.01; // below this it is the scheduler's noise

const slowest = (one) => Math.max(one.times[0]?.[1] ?? 0, ...one.refusals.map(([, seconds]) => seconds ?? 0));

/** `rounds` is what `roundsOf` gives. */
export function Timeline({ rounds }) {
  const [at, choose] = useChoice(rounds.length);
  const lines = useMemo(() => paceOf(rounds), [rounds]);
  if (!rounds.length) {
    const why = "None is on record. Central differential privacy withholds them, and earlier releases kept none.";
    return html`<${Section} title="Rounds by client"><${Note}>${why}<//><//>`;
  }
  const round = rounds[at];
  const most = Math.max(...round.exchanges.map(slowest));
  const stepper = html`<${Stepper} label="Round" at=${at} total=${rounds.length} choose=${choose} />`;
  return html`<${Section} title="Rounds by client" tools=${stepper}>
    ${lines[0].x.length > 0 && html`<${Plot} title="Time that clients took" along="round" lines=${lines} fromZero
      showY=${duration} marks=${round.turn ? [round.turn] : []}
      onPick=${(turn) => choose(rounds.findIndex((one) => one.turn === turn))} />`}
    ${round.exchanges.map((exchange) => html`<${Exchange} ...${exchange} round=${round.name} most=${most} />`)}
  <//>`;
}

/** Summed over a round's exchanges, since they follow each other. */
function paceOf(rounds) {
  const timed = rounds.filter((round) => round.turn && round.exchanges.some((one) => one.median != null));
  const line = (name, of) => ({
    name,
    x: timed.map((round) => round.turn),
    y: timed.map((round) => round.exchanges.reduce((sum, one) => sum + of(one), 0)),
  });
  return [line("median", (one) => one.median ?? 0), line("slowest", slowest)];
}

function Exchange({ round, task, accepted, left_out: leftOut, median, times, refusals, most }) {
  const lags = (seconds) => median > 0 && seconds > Math.max(STRAGGLER_FACTOR * median, median + LEAST_LAG_SECONDS);
  const bar = (name, seconds) => ({ name, size: seconds, figure: duration(seconds) });
  const bars = [
    ...refusals.map(([name, seconds, remark]) => ({ ...bar(name, seconds), remark, tone: "bad" })),
    ...times.map(([name, seconds]) => ({
      ...bar(name, seconds),
      ...(lags(seconds) && { tone: "wary", remark: `straggler: ${(seconds / median).toFixed(1)} times the median` }),
    })),
  ];
  const title = `${round}, ${task}: ${count(accepted)} accepted, ${count(leftOut)} left out`;
  return html`<h3>${title}</h3>
    <${Bars} label=${title} bars=${bars} most=${most} />
    ${times.length < accepted && html`<${Note}>${times.length
      ? `These are the slowest of the ${count(accepted)}, and others at even steps down to the quickest.`
      : "Clients are not timed in a secure or private exchange, in a stream on devices, or across a restart of the coordinator."}<//>`}`;
}

export function Refusals({ rounds }) {
  const [rows, total] = useMemo(() => {
    const exchanges = rounds.flatMap((round) => round.exchanges.map((one) => [round.name, one])).reverse();
    return [
      exchanges.flatMap(([round, one]) => one.refusals.map(([client, , reason]) => ({ round, client, reason }))),
      exchanges.reduce((sum, [, one]) => sum + one.left_out, 0),
    ];
  }, [rounds]);
  const columns = [
    ["When", (row) => row.round, "tight"],
    ["Client", (row) => row.client],
    ["Why", (row) => row.reason, "wide"],
  ];
  return rounds.length > 0 && html`<${Section} title="Refused updates">
    <${Table} label="Refused updates" columns=${columns} rows=${rows} size=${10} empty="None." />
    ${total > rows.length && html`<${Note}>Another ${count(total - rows.length)} were left out, and are not named.<//>`}
  <//>`;
}

/** `clients` are {name, times, reason}, over the whole run. */
export function LeftOut({ clients }) {
  const columns = [
    ["Client", (client) => client.name],
    ["Times", (client) => count(client.times), "tight"],
    ["Why, the last time", (client) => client.reason, "wide"],
  ];
  return clients.length > 0 && html`<${Section} title="Clients left out">
    <${Table} label="Clients left out" columns=${columns} rows=${clients} size=${10} />
  <//>`;
}
