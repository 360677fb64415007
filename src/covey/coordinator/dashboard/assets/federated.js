// A federated job's charts, which are those of its report, fed as its files grow.

import { html, useMemo } from "../charts/base.js";
import { Metrics } from "../charts/curves.js";
import { Funnels } from "../charts/funnel.js";
import { metricsOf, roundsOf } from "../charts/series.js";
import { LeftOut, Refusals, Timeline } from "../charts/timeline.js";
import { allPages, jobPath, moreLines, useLive } from "./api.js";
import { isLive } from "./parts.js";

const OPEN_FUNNELS = 20; // late reports may still change so many of the last

export function Federated({ job }) {
  // Each attempt writes the metrics anew.
  const useFile = (name) => useLive(`${job.id} ${job.attempts}`, (had) => moreLines(job.id, name, had), isLive(job));
  const [[logged], [timed]] = [useFile("metrics.jsonl"), useFile("timeline.jsonl")];
  const metrics = useMemo(() => logged && metricsOf(logged.lines), [logged]);
  const rounds = useMemo(() => timed && roundsOf(timed.lines), [timed]);
  const [funnels = []] = useLive(job.id, (had) => moreFunnels(job, had), isLive(job));
  return html`<${LeftOut} clients=${job.left_out} />
    ${metrics && html`<${Metrics} metrics=${metrics} />`}
    ${rounds && html`<${Timeline} rounds=${rounds} /><${Refusals} rounds=${rounds} />`}
    <${Funnels} funnels=${funnels} />`;
}

function moreFunnels(job, had = []) {
  if (job.nodes.length) return had;
  return allPages((so) => `${jobPath(job.id)}/funnels?offset=${so.length}`, had.slice(0, -OPEN_FUNNELS));
}
