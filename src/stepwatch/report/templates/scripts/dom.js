// Builds elements, and updates a part of the page without disturbing the reader.
const $ = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const count = (value) => value.toLocaleString("en");

// Strings become text, never markup.
function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

// Nodes that stay are kept, and with them the focus, the selection and what is open or ticked.
function patch(parent, nodes) {
  const byId = new Map([...parent.children].filter((each) => each.id).map((each) => [each.id, each]));
  const wanted = new Set(nodes.map((each) => each.id));
  byId.forEach((element, id) => wanted.has(id) || element.remove());
  let place = parent.firstChild;
  for (const node of nodes) {
    const isAlike = place && !place.id && place.nodeName === node.nodeName;
    const old = node.id ? byId.get(node.id) : isAlike && place;
    if (old && old === place) place = place.nextSibling;
    else parent.insertBefore(old || node, place);
    if (old) patchNode(old, node);
  }
  while (place) {
    const next = place.nextSibling;
    place.remove();
    place = next;
  }
}

function patchNode(old, node) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
    return;
  }
  if ("figure" in node.dataset) return; // Its chart takes care of it.
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || name === "tabindex") continue;
    if (!node.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== node.getAttribute(name)) old.setAttribute(name, node.getAttribute(name));
  }
  patch(old, [...node.childNodes]);
}
