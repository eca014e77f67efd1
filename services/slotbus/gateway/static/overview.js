import { get } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { quotaMeter } from "./lists.js";
import { gpuMap } from "./map.js";
import { href, withParams } from "./route.js";
import * as ui from "./widgets.js";

const WINDOWS = { "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400 };
const TROUBLE = ["unhealthy", "withheld", "outsider", "idle", "offline"];
const MOST_ROWS = 5;
const MOST_CARDS_READ = 200;

export const overview = {
  title: "Overview",
  isSearchable: true,
  load: ({ q, state, window }) =>
    Promise.all([
      get("map", { q, state }),
      get("series", { window_s: WINDOWS[window] }),
      get("queue", { q, limit: MOST_ROWS }),
      get("tenants", { limit: 1000 }),
      ...TROUBLE.map((kind) => get("devices", { q, state: kind, limit: MOST_CARDS_READ })),
    ]),
  view: ([map, series, queue, tenants, ...trouble], pool, route) => [
    h("h1.unseen", "Overview"),
    figures(pool),
    h(
      "div.columns",
      h("div.stack", mapPanel(map.nodes, pool, route), troublePanel(trouble)),
      h(
        "div.stack",
        chartPanel(series, pool, route),
        queuePanel(queue, pool),
        tenantPanel(tenants, pool),
      ),
    ),
  ],
};

function figures({ gpus, nodes, ...pool }) {
  const figure = (name, value, note, to, tone) =>
    h("a.figure", { href: href(to), class: tone }, h("span", name), h("b", value), ui.muted(note));
  const down = nodes.silent + nodes.stale + nodes.stopped + nodes.unschedulable;
  const others = Object.entries(nodes).filter(([state, n]) => n && state !== "alive");
  const ofTotal = `of ${format.count(gpus.total, "GPU")}`;
  const load =
    gpus.used === null
      ? "no card reports its load"
      : `load over ${format.count(gpus.measured, "card")}`;
  const wait = pool.queued
    ? `longest wait ${format.duration(pool.longest_wait_s)}`
    : "nobody waits";
  const nodeNote = others.map(([state, n]) => `${format.number(n)} ${state}`).join(", ");
  return h(
    "div.figures",
    figure(
      "Booked",
      format.percent(gpus.booked, gpus.total),
      `${format.number(gpus.booked)} ${ofTotal}`,
      { page: "leases" },
    ),
    figure("Used", format.percent(gpus.used, gpus.measured), load, { page: "devices" }),
    figure("Free GPUs", format.number(gpus.free), `at most ${pool.largest_free} on one node`, {
      state: "free",
    }),
    figure("Leases", format.number(pool.leases), `${format.count(pool.cards.idle, "card")} idle`, {
      page: "leases",
    }),
    figure("Queued", format.number(pool.queued), wait, { page: "queue" }),
    figure(
      "Nodes alive",
      format.number(nodes.alive),
      nodeNote || "none down",
      { page: "nodes" },
      down && "bad",
    ),
  );
}

function mapPanel(nodes, pool, { q, state }) {
  const isFiltered = Boolean(q || state);
  const found = nodes.reduce((sum, node) => sum + node.cards.filter((card) => card[2]).length, 0);
  const extent = `${format.count(found, "card")} on ${format.count(nodes.length, "node")}`;
  const whenEmpty = isFiltered
    ? "No card matches."
    : "No GPUs yet. Run slotbus reporter on each machine.";
  return ui.panel(
    "GPUs",
    [
      ui.muted(extent),
      isFiltered && h("a", { href: withParams({ q: null, state: null }) }, "Show all"),
    ],
    ui.stateChips(pool.cards),
    nodes.length ? gpuMap(nodes, pool.models) : ui.empty(whenEmpty),
  );
}

function chartPanel(series, pool, { window = "15m" }) {
  const choice = (name) =>
    h("a.chip", { href: withParams({ window: name }), "aria-current": name === window }, name);
  return ui.panel("Booked and used", Object.keys(WINDOWS).map(choice), chart(series, pool.gpus));
}

function queuePanel(queue, pool) {
  const entry = (waiting) =>
    h(
      "li",
      { key: waiting.request_id },
      h(
        "div.line",
        ui.leaseLink(waiting.request_id),
        ui.badge(waiting.reason),
        ui.muted(format.duration(waiting.waited_s)),
      ),
      h("div.clipped", [waiting.tenant, format.askedFor(waiting)].filter(Boolean).join(" · ")),
      h("div.clipped.muted", { title: waiting.detail }, waiting.detail.split(";")[0]),
    );
  return ui.panel(
    "Queue",
    seeAll(pool.queued, { page: "queue" }),
    queue.total
      ? h("ul.entries", queue.items.map(entry))
      : ui.empty(pool.queued ? "No request matches." : "Nothing waits."),
  );
}

function tenantPanel({ items, total }, pool) {
  const largest = items
    .toSorted((a, b) => (b.used.gpu ?? 0) - (a.used.gpu ?? 0))
    .slice(0, MOST_ROWS);
  const columns = {
    Tenant: (tenant) => ui.tenantLink(tenant.tenant),
    "GPUs of quota": (tenant) => quotaMeter(tenant, "gpu", pool.gpus.total),
    Queued: (tenant) => format.number(tenant.queued),
  };
  const rows = ui.table(columns, largest, (tenant) => tenant.tenant, "No lease names a tenant.");
  return ui.panel("Tenants", seeAll(total, { page: "tenants" }), rows);
}

/** One row for the cards of a node that have the same trouble, and a few rows for each kind. */
function troublePanel(pages) {
  const sameTrouble = (card) =>
    [card.state, card.node, card.detail, card.holders[0]?.request_id].join("\n");
  const kinds = pages.filter((page) => page.total);
  const groups = kinds.flatMap((page) =>
    [...Map.groupBy(page.items, sameTrouble).values()].slice(0, kinds.length > 2 ? 2 : 4),
  );
  const columns = {
    State: ([card]) => ui.cardState(card.state),
    Cards: (cards) => ui.places([{ node: cards[0].node, devices: cards }]),
    "Held by": ([card]) =>
      card.holders.map((x) => h("span.place", ui.leaseLink(x.request_id), ui.muted(" ", x.owner))),
    Why: ([card]) => ui.cardNote(card),
  };
  const link = ({ total, items: [{ state }] }) =>
    h("a", { href: href({ page: "devices", state }) }, `${format.number(total)} ${state}`);
  const rows = ui.table(
    columns,
    groups,
    ([card]) => sameTrouble(card),
    "No card is unhealthy, withheld, idle or used by an outsider.",
  );
  return ui.panel("Needs attention", kinds.map(link), rows);
}

const seeAll = (total, to) =>
  total > 0 && h("a", { href: href(to) }, `All ${format.number(total)}`);
