// Describes pages as plain data and patches the document to match, so that focus and selection
// survive a refresh. Text only ever becomes text nodes.

const SVG = "http://www.w3.org/2000/svg";
const UNPRINTABLE = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const described = new WeakMap();

/** `h("a.big", {href}, ...children)`. Beside attributes, props may have:
 *  `key` (which element this is), `memo` (skip it while equal) and `--names` (CSS variables).
 *  A child may be a function, called only if the element is not skipped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = rest[0]?.constructor === Object && !("tag" in rest[0]);
  const { key, memo, ...props } = hasProps ? rest.shift() : {};
  if (props.class) classes.push(props.class);
  if (classes.length) props.class = classes.join(" ");
  return { tag, key, memo, props, children: rest };
}

export function render(parent, ...children) {
  const wanted = flatten(children);
  const keys = new Set(wanted.map((child) => child.key));
  const keyed = new Map();
  for (const node of [...parent.childNodes]) {
    const key = described.get(node)?.key;
    if (key === undefined) continue;
    if (keys.has(key)) keyed.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const child of wanted) {
    const known = child.key === undefined ? next : keyed.get(child.key);
    keyed.delete(child.key);
    const node = known && suits(known, child) ? known : create(parent, child);
    update(node, child);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function flatten(children) {
  return children.flatMap((child) => {
    if (typeof child === "function") return flatten([child()]);
    if (Array.isArray(child)) return flatten(child);
    if (child === null || child === undefined || child === false || child === "") return [];
    return typeof child === "object" ? child : { text: printable(child) };
  });
}

function printable(text) {
  const escape = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(UNPRINTABLE, escape);
}

function suits(node, child) {
  const before = described.get(node);
  return before && before.tag === child.tag && before.key === child.key;
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode("");
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function update(node, child) {
  const before = described.get(node);
  if (child.memo !== undefined && before?.memo === child.memo) return;
  described.set(node, { tag: child.tag, key: child.key, memo: child.memo, props: child.props });
  if (!child.tag) {
    if (node.data !== child.text) node.data = child.text;
    return;
  }
  for (const name of Object.keys({ ...before?.props, ...child.props })) {
    if (before?.props[name] !== child.props[name]) setProp(node, name, child.props[name]);
  }
  if (child.children.length || node.firstChild) render(node, child.children);
}

function setProp(node, name, value) {
  const isAbsent = value === undefined || value === null || value === false;
  if (name.startsWith("--")) node.style.setProperty(name, isAbsent ? "" : value);
  else if (isAbsent) node.removeAttribute(name);
  else node.setAttribute(name, value);
}
