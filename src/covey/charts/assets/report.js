// The page of report.html. `metrics` and `timeline` are the text of those files; its tables are [name, text] pairs.

import { Badge, Facts, html, Note, Section, Time } from "./base.js";
import { Metrics } from "./curves.js";
import { Funnels } from "./funnel.js";
import { metricsOf, parseLines, roundsOf } from "./series.js";
import { LeftOut, Refusals, Timeline } from "./timeline.js";

function Report({ name, state, reason, written, metrics, best, spent, timeline, funnels, left_out, ...origin }) {
  const rounds = roundsOf(parseLines(timeline));
  return html`<header class="title">
      <h1>${name}</h1>
      <${Badge} word=${state} />
      <span class="note">as of <${Time} at=${written} /></span>
    </header>
    ${reason && html`<p class="reason">${reason}</p>`}
    ${best && html`<${Note}>The run ${best}<//>`}
    <${LeftOut} clients=${left_out} />
    <${Metrics} metrics=${metricsOf(parseLines(metrics))} spent=${spent} />
    <${Timeline} rounds=${rounds} />
    <${Refusals} rounds=${rounds} />
    <${Funnels} funnels=${funnels} />
    <${Origin} ...${origin} />`;
}

/** What a run is made of, in each stretch of its rounds. */
function Recipe({ options, settings, code }) {
  return html`<h3>Options</h3>
    <${Facts} pairs=${options} />
    <h3>Settings</h3>
    ${settings.length ? html`<${Facts} pairs=${settings} />` : html`<${Note}>None.<//>`}
    <h3>Code, by the start of its SHA-256</h3>
    <${Facts} pairs=${code} />`;
}

/** `earlier` has what the run was made of before each forced resume, and `until` how many rounds were committed then. */
function Origin({ earlier, versions, packages, ...latest }) {
  const step = (at) => (at ? `Then resume it with --force, from round ${earlier[at - 1].until + 1}` : "First run it");
  return html`<${Section} title="To repeat it">
    ${earlier.length > 0 && html`<${Note}>Its settings, code or data were changed on the way, so no single command repeats it. Rounds are counted over all loops.<//>`}
    ${earlier.map((stage, at) => html`<p><b>${step(at)} up to round ${stage.until}, with:</b></p><${Recipe} ...${stage} />`)}
    ${earlier.length > 0 && html`<p><b>${step(earlier.length)}, with:</b></p>`}
    <${Recipe} ...${latest} />
    <h3>Versions</h3>
    <${Facts} pairs=${versions} />
    <details>
      <summary>The ${packages.length} packages beside the server function</summary>
      <pre tabindex="0">${packages.join("\n")}</pre>
    </details>
  <//>`;
}

const contents = JSON.parse(document.getElementById("run").textContent);
preact.render(html`<${Report} ...${contents} />`, document.querySelector("main"));
