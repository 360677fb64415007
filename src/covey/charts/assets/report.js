// The page of report.html. `metrics` and `timeline` are the text of those files; its tables are [name, text] pairs.

import { Badge, Facts, html, Note, Section, Time } from "./base.js";
import { Metrics } from "./curves.js";
import { Funnels } from "./funnel.js";
import { metricsOf, parseLines, roundsOf } from "./series.js";
import { Refusals, Timeline } from "./timeline.js";

function Report({ name, state, reason, written, metrics, best, spent, timeline, funnels, ...origin }) {
  const rounds = roundsOf(parseLines(timeline));
  return html`<header class="title">
      <h1>${name}</h1>
      <${Badge} word=${state} />
      <span class="note">as of <${Time} at=${written} /></span>
    </header>
    ${reason && html`<p class="reason">${reason}</p>`}
    ${best && html`<${Note}>The run ${best}<//>`}
    <${Metrics} metrics=${metricsOf(parseLines(metrics))} spent=${spent} />
    <${Timeline} rounds=${rounds} />
    <${Refusals} rounds=${rounds} />
    <${Funnels} funnels=${funnels} />
    <${Origin} ...${origin} />`;
}

function Origin({ options, settings, code, versions, packages }) {
  return html`<${Section} title="To repeat it">
    <h3>Options</h3>
    <${Facts} pairs=${options} />
    <h3>Settings</h3>
    ${settings.length ? html`<${Facts} pairs=${settings} />` : html`<${Note}>None.<//>`}
    <h3>Code, by the start of its SHA-256</h3>
    <${Facts} pairs=${code} />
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
