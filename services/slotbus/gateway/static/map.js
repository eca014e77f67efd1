// Every card of the pool. A node is one link, and the whole map is one stop for Tab.

import { get } from "./api.js";
import { h, render } from "./dom.js";
import * as format from "./format.js";
import { href } from "./route.js";
import { CARD_STATES, cardNote, swatch } from "./widgets.js";

const LARGE_UP_TO_NODES = 12;
const NAMED_UP_TO_NODES = 96;
const TIP_DELAY_MS = 120;
const MOST_TIP_ROWS = 16;
const LARGEST_PAGE = 1000;

let tabStop = null;

export function gpuMap(nodes, models) {
  const groups = Map.groupBy(nodes, (node) => node.model);
  const density =
    nodes.length > NAMED_UP_TO_NODES
      ? "dense"
      : nodes.length > LARGE_UP_TO_NODES
        ? "named"
        : "large";
  const names = [...groups.keys()].sort();
  if (!nodes.some((node) => node.node === tabStop)) tabStop = groups.get(names[0])[0].node;
  const group = (name) =>
    h(
      "div.group",
      { key: name, "--across": across(groups.get(name)) },
      groupHeading(name, models.find((entry) => entry.model === name)?.gpus),
      h(
        "div.tiles",
        groups.get(name).map((node) => tile(node, density)),
      ),
    );
  return h("div.map", { class: density, role: "group", "aria-label": "GPU map" }, names.map(group));
}

const across = (nodes) => Math.min(Math.max(...nodes.map((node) => node.cards.length), 4), 8);

function groupHeading(name, gpus) {
  const free = gpus && `${format.number(gpus.free)} of ${format.number(gpus.total)} free`;
  return h("h3", name, h("span.muted", free));
}

function tile(node, density) {
  const isStop = node.node === tabStop;
  const counts = Object.entries(Object.groupBy(node.cards, ([state]) => state));
  // Only large cards show their load, so it must not redraw the others.
  const cards = density === "large" ? node.cards : node.cards.map((card) => card.slice(0, 3));
  const props = {
    key: node.node,
    memo: `${density} ${isStop} ${node.state} ${cards}`,
    href: href({ page: "node", name: node.node }),
    tabindex: isStop ? 0 : -1,
    "data-node": node.node,
    "aria-label": `${node.node}: ${counts.map(([state, of]) => `${of.length} ${state}`).join(", ")}`,
  };
  const name = h("span.name", h("bdi", node.node), node.state !== "alive" && h("em", node.state));
  return h("a.tile", props, () => [density !== "dense" && name, h("span.cards", cards.map(cell))]);
}

function cell([state, booked, isFound, load]) {
  const isHeldAnyway = booked > 0 && !["shared", "leased", "idle"].includes(state);
  const classes = [state, isHeldAnyway && "held", !isFound && "faded"].filter(Boolean).join(" ");
  const showsLoad = ["shared", "leased"].includes(state) && Number.isInteger(load);
  return h(
    "i.card",
    { class: classes, "--booked": state === "shared" && booked },
    showsLoad && `${load}%`,
  );
}

export function watchMap(page, tip) {
  let timer, shownFor;
  const hide = () => {
    clearTimeout(timer);
    shownFor = null;
    tip.hidden = true;
  };
  const show = (event) => {
    const target = event.target.closest(".tile");
    if (target === shownFor) return;
    hide();
    shownFor = target;
    if (!target) return;
    timer = setTimeout(async () => {
      const query = { node: target.dataset.node, limit: LARGEST_PAGE };
      const found = await get("devices", query).catch(() => null);
      if (found && shownFor === target && target.isConnected) showTip(tip, target, found.items);
    }, TIP_DELAY_MS);
  };
  page.addEventListener("pointerover", show);
  page.addEventListener("focusin", show);
  for (const type of ["pointerleave", "focusout"]) page.addEventListener(type, hide);
  window.addEventListener("hashchange", hide);
  page.addEventListener("keydown", (event) => (event.key === "Escape" ? hide() : moveFocus(event)));
}

function showTip(tip, target, cards) {
  const holder = (x) => x.request_id + (x.tenant ? ` (${x.tenant})` : "");
  const row = (card) =>
    h(
      "tr",
      h("td", swatch(card.state), ` ${format.deviceName(card)}`),
      h("td", CARD_STATES[card.state]),
      h("td", card.utilization !== null && `${card.utilization}%`),
      h("td", [...card.holders.map(holder), cardNote(card)].filter(Boolean).join(", ")),
    );
  const more = cards.length - MOST_TIP_ROWS;
  render(
    tip,
    h("b", target.dataset.node),
    h("table", h("tbody", cards.slice(0, MOST_TIP_ROWS).map(row))),
    more > 0 && h("span.muted", `and ${more} more`),
  );
  tip.hidden = false;
  const box = target.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  const left = Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 20));
  tip.style.left = `${left + scrollX}px`;
  tip.style.top = `${scrollY + (fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6)}px`;
}

function moveFocus(event) {
  const from = event.target.closest(".tile");
  if (!from || event.altKey || event.ctrlKey || event.metaKey) return;
  const tiles = [...from.closest(".map").querySelectorAll(".tile")];
  const at = tiles.indexOf(from);
  const choose = {
    ArrowLeft: () => tiles[at - 1],
    ArrowRight: () => tiles[at + 1],
    ArrowUp: () => inNextRow(from, tiles.slice(0, at).reverse(), -1),
    ArrowDown: () => inNextRow(from, tiles.slice(at + 1), 1),
    Home: () => tiles[0],
    End: () => tiles.at(-1),
  }[event.key];
  if (!choose) return;
  event.preventDefault();
  const to = choose() ?? from;
  [from.tabIndex, to.tabIndex, tabStop] = [-1, 0, to.dataset.node];
  to.focus();
}

function inNextRow(from, candidates, direction) {
  const first = candidates.find((tile) => (tile.offsetTop - from.offsetTop) * direction > 0);
  const row = candidates.filter((tile) => tile.offsetTop === first?.offsetTop);
  const distance = (tile) => Math.abs(tile.offsetLeft - from.offsetLeft);
  return row.sort((a, b) => distance(a) - distance(b))[0];
}
