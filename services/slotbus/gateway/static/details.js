// The pages of one node and of one request.

import { find, get } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { bookedMeter, leaseTable, nodeNotes } from "./lists.js";
import { href } from "./route.js";
import * as ui from "./widgets.js";

const MOST_DEVICES = 1000;

const heading = (kind, name, state) =>
  h("div.title", ui.muted(kind), h("h1", h("bdi", name)), state && ui.badge(state));

export const node = {
  title: "Node",
  under: "nodes",
  load: ({ name, offset }) =>
    Promise.all([
      find("nodes", name),
      get("devices", { node: name, limit: MOST_DEVICES }),
      get("leases", { node: name, offset, limit: ui.PAGE_SIZE }),
    ]),
  view: ([found, devices, leases], pool, { name }) => {
    if (!found) return [heading("Node", name), ui.empty("The pool has no such node.")];
    const resources = new Set(["gpu", "cpu", "memory", ...Object.keys(found.total)]);
    const booked = [...resources].map((resource) => [
      `${format.resource(resource)} booked`,
      bookedMeter(found, resource),
    ]);
    const about = {
      Heard: `${format.duration(pool.now - found.heard_at)} ago`,
      [`${found.state} since`]: format.moment(found.since_ms / 1000),
      Isolation: found.isolation,
      Attributes:
        Object.entries(found.attributes)
          .map((pair) => pair.join("="))
          .join(", ") || null,
    };
    const past = h("a", { href: href({ page: "history", node: name }) }, "History");
    return [
      heading("Node", name, found.state),
      nodeNotes(found).map((note) => h("p.note", note)),
      h("section.panel", ui.facts({ ...Object.fromEntries(booked), ...about })),
      ui.panel("Devices", null, ui.deviceTable(devices.items, { withNode: false })),
      ui.panel("Leases", past, leaseTable(leases.items, pool), ui.pager(leases)),
    ];
  },
};

export const lease = {
  title: "Lease",
  under: "leases",
  load: async ({ id }) => {
    const [answer, devices] = await Promise.all([
      find("explain", id),
      get("devices", { request_id: id, limit: MOST_DEVICES }),
    ]);
    const isHeld = answer?.state === "granted" || devices.total > 0;
    return [answer, devices, isHeld ? await find("leases", id) : null];
  },
  view: ([answer, devices, held], pool, { id }) => {
    if (held) return heldView(held, devices.items);
    if (!answer)
      return [heading("Lease", id), ui.empty("No request has this id, or it ended long ago.")];
    if (answer.state === "queued") return queuedView(answer);
    const end = { Reason: answer.reason, Detail: answer.detail, "Fencing token": answer.token };
    return [heading("Lease", id, answer.state), h("section.panel", ui.facts(end))];
  },
};

const terms = (request) => ({
  Tenant: ui.tenantLink(request.tenant),
  Owner: request.owner ?? format.UNKNOWN,
  "Asked for": format.askedFor(request),
  Priority: `${request.priority}${request.preemptible ? ", preemptible" : ""}`,
});

function heldView(held, devices) {
  const about = {
    ...terms(held),
    Where: ui.places(held.slots, 16),
    Granted:
      held.granted_at && `${format.moment(held.granted_at)} (${format.duration(held.age_s)} ago)`,
    Waited: format.duration(held.waited_s),
    Idle: held.idle_s === null ? "not known" : format.duration(held.idle_s),
    TTL: held.state === "granted" ? format.duration(held.ttl_s) : "none while it has processes",
    "Ends by": held.ends_by && format.moment(held.ends_by),
    "Fencing token": held.token,
  };
  return [
    heading("Lease", held.request_id, held.state),
    held.notice && h("p.note", `${held.notice.reason}: ${held.notice.detail}`),
    h("section.panel", ui.facts(about)),
    ui.panel("Devices", null, ui.deviceTable(devices, { withNode: true })),
  ];
}

function queuedView({ request, reason, detail, nodes = {}, advice = [] }) {
  const causes = Object.entries(nodes).map(([cause, n]) => [
    format.words(cause),
    format.count(n, "node"),
  ]);
  return [
    heading("Request", request.request_id, "queued"),
    h("section.panel", ui.facts({ ...terms(request), Waited: format.duration(request.waited_s) })),
    ui.panel(
      "Why it waits",
      ui.badge(reason),
      h("p", detail),
      ui.facts(Object.fromEntries(causes)),
    ),
    advice.length > 0 &&
      ui.panel(
        "What would help",
        null,
        h(
          "ul",
          advice.map((text) => h("li", text)),
        ),
      ),
  ];
}
