// Polls the page that the address names, and says plainly when what it shows is not current.

import { ApiError, get, hasToken, setToken } from "./api.js";
import { lease, node } from "./details.js";
import { h, render } from "./dom.js";
import * as format from "./format.js";
import { devices, history, leases, nodes, queue, tenants } from "./lists.js";
import { watchMap } from "./map.js";
import { overview } from "./overview.js";
import { api } from "./reference.js";
import { currentRoute, href, withParams } from "./route.js";
import { empty } from "./widgets.js";

const PAGES = new Map(
  Object.entries({
    "": overview,
    nodes,
    devices,
    leases,
    queue,
    tenants,
    history,
    api,
    node,
    lease,
  }),
);
const POLL_MS = 2000;
const TYPING_MS = 150;
const THEME = "slotbus-theme";

const element = (id) => document.getElementById(id);
const [main, search] = [element("page"), element("search")];
let [turn, timer, shownAt, shownHash] = [0, null, null, null];

async function refresh() {
  clearTimeout(timer);
  const [ownTurn, route, hash] = [++turn, currentRoute(), location.hash];
  const page = PAGES.get(route.page) ?? overview;
  let pool, data, failure;
  try {
    pool = await get("pool");
    if (!(page.isStatic && shownHash === hash)) data = await page.load(route, pool);
  } catch (error) {
    failure = error;
  }
  if (ownTurn !== turn) return;
  if (failure?.status === 401) return askForToken();
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
  if (failure) return showFailure(failure);
  [shownAt, shownHash] = [Date.now() / 1000, hash];
  render(element("pool"), pool.pool);
  document.title = `${route.name ?? route.id ?? page.title} · ${pool.pool} · Slotbus`;
  showStatus(pool.warnings.length ? "stale" : "live", pool.warnings);
  if (data) render(main, h("div.stack", { key: route.page }, page.view(data, pool, route)));
}

function showFailure(error) {
  if (error instanceof ApiError) {
    shownHash = null;
    render(main, empty("This page could not be loaded."));
    return showStatus("error", [error.message]);
  }
  const age =
    shownAt &&
    `This is the pool as of ${format.clock(shownAt)}, ${format.duration(Date.now() / 1000 - shownAt)} ago.`;
  showStatus("disconnected", [`The gateway does not answer; trying again. ${age ?? ""}`]);
}

function showStatus(status, warnings) {
  document.body.dataset.status = status;
  render(element("status"), status);
  render(
    element("banner"),
    warnings.map((text) => h("p", text)),
  );
}

function askForToken() {
  const note = hasToken() ? "That token was refused." : "It is kept until this tab is closed.";
  render(element("sign-in-note"), note);
  render(main);
  shownHash = null;
  showStatus("locked", []);
  element("sign-in").hidden = false;
  element("token").focus();
}

function navigate(event) {
  const route = currentRoute();
  const page = PAGES.get(route.page) ?? overview;
  const link = ([name, { title, under }]) => {
    const props = {
      href: href({ page: name }),
      "aria-current": name === (page.under ?? route.page) && "page",
    };
    return !under && h("a", props, title);
  };
  render(element("nav"), [...PAGES].map(link));
  if (search.value.trim() !== (route.q ?? "")) search.value = route.q ?? "";
  if (event && main.dataset.page !== route.page) {
    render(main, empty("Loading…"));
    shownHash = null;
    if (document.activeElement === document.body) main.focus();
    scrollTo(0, 0);
  }
  main.dataset.page = route.page;
  refresh();
}

function watchSearch() {
  let typing;
  const apply = () => {
    const q = search.value.trim();
    if (PAGES.get(currentRoute().page)?.isSearchable) location.replace(withParams({ q }));
    else location.assign(href({ q }));
  };
  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(apply, TYPING_MS);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    search.select();
    search.focus();
  });
}

function watchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const present = () => localStorage.getItem(THEME) ?? (system.matches ? "dark" : "light");
  const other = () => (present() === "dark" ? "light" : "dark");
  const apply = () => {
    document.documentElement.dataset.theme = present();
    render(element("theme"), `${other()} theme`);
  };
  element("theme").addEventListener("click", () => {
    localStorage.setItem(THEME, other());
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

element("skip").addEventListener("click", () => main.focus());
element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header cannot hold other characters, and no token has them.
  setToken(
    element("token")
      .value.trim()
      .replace(/[^!-~]/g, "?"),
  );
  element("token").value = "";
  element("sign-in").hidden = true;
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
window.addEventListener("hashchange", navigate);
watchTheme();
watchSearch();
watchMap(main, element("tip"));
navigate();
