// @ts-check
// Everything that comes from the node reaches the page through el(), as text.

/** @typedef {Node | string} Child */

/** @param {string} id */
export const byID = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {string | Record<string, string>} attributes a class, or any attributes
 * @param {...Child} children
 */
export function el(tag, attributes, ...children) {
  const isDrawing = ["svg", "rect", "title"].includes(tag);
  const node = isDrawing ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

/**
 * A link to another view of the dashboard.
 * @param {"sandbox" | "request"} view
 * @param {string} id
 * @param {Child} text
 */
export const linkTo = (view, id, text = id) => el("a", { href: `?${new URLSearchParams({ [view]: id })}` }, text);

/**
 * A table in a card, or a remark if it has no rows. A heading that begins with ">" is a number's.
 * @param {string[]} headings
 * @param {Element[]} rows
 * @param {string} none
 */
export function table(headings, rows, none) {
  if (!rows.length) return el("p", "card none", none);
  const head = headings.map((text) => el("th", text.startsWith(">") ? "number" : "", text.replace(">", "")));
  return el("div", "card", el("table", "", el("thead", "", el("tr", "", ...head)), el("tbody", "", ...rows)));
}

/**
 * Makes parent's children look like the given ones, and keeps every node that it can. A refresh
 * then disturbs neither the focus, nor a selection, nor a scroll position. Nodes with a data-key
 * are matched by it, so that a row stays the same node when others come and go; the rest by order.
 * @param {Element} parent
 * @param {...Child} children
 */
export function render(parent, ...children) {
  /** @param {Node} node */
  const keyOf = (node) => (node instanceof Element ? node.nodeName + (node.getAttribute("data-key") ?? "") : "");
  const old = Map.groupBy([...parent.childNodes], keyOf);
  const wanted = children.map((child) => {
    const fresh = typeof child === "string" ? document.createTextNode(child) : child;
    const kept = old.get(keyOf(fresh))?.shift();
    if (kept) update(kept, fresh);
    return kept ?? fresh;
  });
  // Moving a node loses its focus. With the unwanted ones gone first, only a change of order moves any.
  for (const unwanted of [...old.values()].flat()) unwanted.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {Node} kept
 * @param {Node} fresh
 */
function update(kept, fresh) {
  if (!(kept instanceof Element && fresh instanceof Element)) {
    if (kept.nodeValue !== fresh.nodeValue) kept.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of kept.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) kept.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
  }
  render(kept, ...fresh.childNodes);
}
