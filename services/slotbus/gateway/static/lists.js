// The pages that are one table.

import { get } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { withParams } from "./route.js";
import * as ui from "./widgets.js";

const EXACT_FILTERS = ["tenant", "owner", "node"];
const PERIODS = { "1h": 3600, "24h": 86400, "7d": 604800, "30d": 2592000 };
const HISTORY_TIMEOUT_MS = 130_000;

function listPage(title, path, body, chips = () => null) {
  return {
    title,
    isSearchable: true,
    load: ({ page, ...filters }) => get(path, { ...filters, limit: ui.PAGE_SIZE }),
    view: (found, pool, route) => [
      h(
        "div.title",
        h("h1", title),
        ui.muted(format.number(found.total)),
        exactFilters(route),
        chips(pool),
      ),
      h("section.panel", body(found.items, pool), ui.pager(found)),
    ],
  };
}

function exactFilters(route) {
  const given = EXACT_FILTERS.filter((name) => route[name]);
  return given.map((name) => ui.chip(name, route[name], `${name}: ${route[name]} ×`));
}

export function bookedMeter(node, name) {
  const [booked, total] = [node.allocated[name] ?? 0, node.total[name]];
  if (!total) return format.UNKNOWN;
  return ui.meter(booked, total, `${format.amount(name, booked)} / ${format.amount(name, total)}`);
}

export function nodeNotes(node) {
  const broken = node.devices.filter((device) => !["ok", "unavailable"].includes(device.state));
  return [
    ...node.notes,
    ...node.cordons.map((c) => `${c.device ?? "node"} cordoned${c.reason && `: ${c.reason}`}`),
    broken.length > 0 && `${format.count(broken.length, "device")} out of service`,
  ].filter(Boolean);
}

function models(node) {
  const offered = node.devices.filter((device) => device.state !== "unavailable");
  const groups = Map.groupBy(offered, (device) => device.model ?? device.resource);
  return [...groups].map(([model, of]) => `${of.length} × ${model}`).join(", ") || format.UNKNOWN;
}

export const nodes = listPage(
  "Nodes",
  "nodes",
  (items, pool) => {
    const columns = {
      Node: (node) => ui.nodeLink(node.node),
      State: (node) => ui.badge(node.state),
      Devices: models,
      "GPU booked": (node) => bookedMeter(node, "gpu"),
      "CPU booked": (node) => bookedMeter(node, "cpu"),
      "Memory booked": (node) => bookedMeter(node, "memory"),
      Leases: (node) => node.leases,
      Heard: (node) => `${format.duration(pool.now - node.heard_at)} ago`,
      Notes: (node) => nodeNotes(node).join("; "),
    };
    return ui.table(columns, items, (node) => node.node, "No nodes.");
  },
  (pool) => h("div.chips", ui.countChips("state", pool.nodes)),
);

export const devices = listPage(
  "Devices",
  "devices",
  (items) => ui.deviceTable(items, { withNode: true }),
  (pool) => ui.stateChips(pool.cards),
);

const whose = {
  Tenant: (row) => ui.tenantLink(row.tenant),
  Owner: (row) => row.owner ?? format.UNKNOWN,
};

export function leaseTable(items, pool) {
  const idle = ({ idle_s }) =>
    idle_s >= pool.idle_after_s
      ? h("span.badge.warn", format.duration(idle_s))
      : format.duration(idle_s || null);
  const columns = {
    Lease: (lease) => ui.leaseLink(lease.request_id),
    State: (lease) => ui.badge(lease.state),
    ...whose,
    Where: (lease) => ui.places(lease.slots),
    Holds: format.askedFor,
    Age: (lease) => format.duration(lease.age_s),
    Idle: idle,
    Notice: (lease) => lease.notice?.detail,
  };
  return ui.table(columns, items, (lease) => `${lease.token} ${lease.slots[0].node}`, "No leases.");
}

export const leases = listPage("Leases", "leases", leaseTable);

export const queue = listPage(
  "Queue",
  "queue",
  (items) => {
    const columns = {
      Request: (waiting) => ui.leaseLink(waiting.request_id),
      Priority: (waiting) => waiting.priority,
      ...whose,
      Asks: format.askedFor,
      Waited: (waiting) => format.duration(waiting.waited_s),
      Reason: (waiting) => ui.badge(waiting.reason),
      Why: (waiting) => ui.muted(waiting.detail),
    };
    return ui.table(columns, items, (waiting) => waiting.request_id, "Nothing waits.");
  },
  (pool) => h("div.chips", ui.countChips("reason", pool.queue_reasons)),
);

/** Against the tenant's limit or, with none, against `whole`. */
export function quotaMeter(tenant, name, whole) {
  const [used, limit] = [Number(tenant.used[name] ?? 0), tenant.limit?.[name]];
  const held = format.amount(name, used);
  if (limit === undefined)
    return whole ? ui.meter(used, whole, `${held}, no limit`, "unlimited") : held;
  const tone = used >= limit && (used > limit ? "over" : "full");
  return ui.meter(used, limit, `${held} / ${format.amount(name, limit)}`, tone);
}

export const tenants = listPage("Tenants", "tenants", (items, pool) => {
  const names = new Set([
    "gpu",
    "cpu",
    "memory",
    ...items.flatMap((t) => Object.keys(t.limit ?? {})),
  ]);
  const usage = (name) => (tenant) => quotaMeter(tenant, name, name === "gpu" && pool.gpus.total);
  const columns = {
    Tenant: (tenant) => ui.tenantLink(tenant.tenant),
    ...Object.fromEntries([...names].map((name) => [format.resource(name), usage(name)])),
    Queued: (tenant) => format.number(tenant.queued),
    Weight: (tenant) => tenant.weight,
    "May borrow": (tenant) => (tenant.borrow ? "yes" : "no"),
  };
  return ui.table(
    columns,
    items,
    (tenant) => tenant.tenant,
    "No quotas, and no lease names a tenant.",
  );
});

export const history = {
  title: "History",
  isStatic: true,
  load: ({ page, period = "24h", ...filters }, pool) => {
    const since = Math.floor(pool.now - (PERIODS[period] ?? PERIODS["24h"]));
    return get("history", { ...filters, since, limit: ui.PAGE_SIZE }, HISTORY_TIMEOUT_MS);
  },
  view: (found, pool, { period = "24h", ...route }) => {
    const choice = (name) =>
      h("a.chip", { href: withParams({ period: name }), "aria-current": name === period }, name);
    const past = {
      Lease: (lease) => ui.leaseLink(lease.request_id),
      ...whose,
      Where: (lease) => ui.places(lease.slots),
      From: (lease) => format.moment(lease.granted_at),
      For: (lease) => format.duration((lease.ended_at ?? found.until) - lease.granted_at),
      End: (lease) => (lease.reason ? ui.badge(lease.reason) : ui.muted("still held")),
    };
    const totals = {
      Tenant: ({ tenant }) =>
        tenant ? h("a", { href: withParams({ tenant }) }, tenant) : format.UNKNOWN,
      Leases: (row) => format.number(row.leases),
      "GPU-hours": (row) => format.number(row.gpu_hours),
    };
    const trimmed =
      found.complete_from &&
      `; leases that ended before ${format.moment(found.complete_from)} are trimmed`;
    const extent = [
      format.count(found.count, "lease"),
      `, as of ${format.moment(found.until)}`,
      trimmed,
    ];
    return [
      h(
        "div.title",
        h("h1", "History"),
        ui.muted(extent),
        exactFilters(route),
        h("div.chips", Object.keys(PERIODS).map(choice)),
      ),
      h(
        "div.columns",
        h(
          "section.panel",
          ui.table(past, found.items, (lease) => lease.token, "No leases."),
          ui.pager(found),
        ),
        h(
          "section.panel",
          ui.table(totals, found.tenants, (row) => row.tenant, "No use."),
        ),
      ),
    ];
  },
};
