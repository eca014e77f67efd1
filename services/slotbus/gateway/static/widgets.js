import { h } from "./dom.js";
import * as format from "./format.js";
import { currentRoute, href, withParams } from "./route.js";

export const PAGE_SIZE = 50;
export const CARD_STATES = {
  free: "Free",
  shared: "Shared",
  leased: "Leased",
  idle: "Leased but idle",
  outsider: "Outsider",
  unhealthy: "Unhealthy",
  cordoned: "Cordoned",
  withheld: "Withheld",
  offline: "Offline",
};
const TONES = {
  good: ["alive", "granted", "attached"],
  bad: ["silent", "stale", "unhealthy", "impossible", "rejected"],
  warn: ["unschedulable", "fragmented", "over_quota", "ending", "queued"],
};

export const nodeLink = (name) => h("a", { href: href({ page: "node", name }) }, name);
export const leaseLink = (id) => h("a", { href: href({ page: "lease", id }) }, id);
export const tenantLink = (tenant) =>
  tenant ? h("a", { href: href({ page: "leases", tenant }) }, tenant) : format.UNKNOWN;
export const muted = (...text) => h("span.muted", text);
export const empty = (text) => h("p.empty", text);
export const swatch = (state) =>
  h("i.card", { class: state, "--booked": state === "shared" && 0.5 });
export const cardState = (state) => h("span.state", swatch(state), CARD_STATES[state]);

export function badge(word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(word));
  return h("span.badge", { class: tone }, format.words(word));
}

export function panel(title, aside, ...content) {
  return h("section.panel", h("header", h("h2", title), h("div.aside", aside)), content);
}

export function meter(part, whole, label, tone) {
  const fill = h("span.fill", { class: tone, "--part": Math.min(part / whole || 0, 1) });
  return h("span.meter", h("span.track", fill), h("span.reading", label));
}

/** `columns` maps each heading to a function of a row. */
export function table(columns, rows, keyOf, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const headings = Object.keys(columns).map((name) => h("th", { scope: "col" }, name));
  const cells = (row) => Object.values(columns).map((cell) => h("td", cell(row)));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("div.scroll", h("table", h("thead", h("tr", headings)), h("tbody", body)));
}

export function facts(pairs) {
  const shown = Object.entries(pairs).filter(([, value]) => value || value === 0);
  return h(
    "dl",
    shown.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

export function pager(page) {
  const offset = Number(currentRoute().offset ?? 0);
  if (!offset && page.next_offset === null) return null;
  const step = (text, to) => h("a.chip", { href: to !== null && withParams({ offset: to }) }, text);
  const range = [Math.min(offset + 1, page.total), offset + page.items.length].map(format.number);
  return h(
    "nav.pager",
    { "aria-label": "Pages of results" },
    muted(`${range.join("–")} of ${format.number(page.total)}`),
    step("Previous", offset ? Math.max(offset - PAGE_SIZE, 0) : null),
    step("Next", page.next_offset),
  );
}

/** A link that turns one value of a filter on or off. */
export function chip(name, value, ...label) {
  const isOn = currentRoute()[name] === value;
  const props = { href: withParams({ [name]: isOn ? null : value }), "aria-current": isOn };
  return h("a.chip", { key: `${name}=${value}`, ...props }, label);
}

export function countChips(name, counts) {
  const shown = Object.entries(counts).filter(([value, n]) => n || currentRoute()[name] === value);
  return shown.map(([value, n]) =>
    chip(name, value, format.words(value), h("b", format.number(n))),
  );
}

export function places(slots, most = 3) {
  const place = ({ node, devices }) =>
    h(
      "span.place",
      nodeLink(node),
      devices.length > 0 && muted(` [${format.deviceList(devices)}]`),
    );
  const more = slots.length > most && muted(`and ${slots.length - most} more`);
  return [slots.slice(0, most).map(place), more];
}

export function cardNote(card) {
  const outsiders = card.outsiders.map((p) => `${p.user} ${p.name} (pid ${p.pid})`.trim());
  const idle = card.state === "idle" && `no work for ${format.duration(card.idle_s)}`;
  const cause = card.state === "outsider" && outsiders.length ? null : card.detail;
  return [cause, idle, ...outsiders, ...card.events].filter(Boolean).join("; ");
}

export function deviceTable(cards, { withNode }) {
  const load = (c) =>
    c.utilization === null
      ? format.UNKNOWN
      : meter(c.utilization, 100, `${c.utilization}%`, "used");
  const memory = (c) =>
    c.memory_used === null || c.memory === null
      ? format.size(c.memory)
      : meter(c.memory_used, c.memory, `${format.size(c.memory_used)} / ${format.size(c.memory)}`);
  const holder = ({ request_id, share }) =>
    h("span.place", leaseLink(request_id), share < 1 && muted(` ${format.percent(share, 1)}`));
  const columns = {
    ...(withNode && { Node: (c) => nodeLink(c.node) }),
    Device: (c) => h("span", { title: c.id }, format.deviceName(c)),
    Model: (c) => c.model ?? c.resource,
    State: (c) => cardState(c.state),
    Load: load,
    Memory: memory,
    Temp: (c) => (c.temperature === null ? format.UNKNOWN : `${c.temperature} °C`),
    "Held by": (c) => c.holders.map(holder),
    Notes: cardNote,
    ...(!withNode && { Id: (c) => muted(c.id) }),
  };
  return table(columns, cards, (c) => `${c.node}\n${c.id}`, "No devices.");
}

export function stateChips(counts) {
  const one = (state) =>
    chip("state", state, cardState(state), h("b", format.number(counts[state])));
  return h("div.chips", Object.keys(CARD_STATES).map(one));
}
