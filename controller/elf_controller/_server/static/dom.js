"use strict";
// Building and updating elements. Names and reasons are other people's text: they enter as text nodes, never as markup.

const byId = id => document.getElementById(id);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(child => child !== ""));
  return element;
}
const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Updates nodes in place, so that the focus, a selection or a tooltip outlasts the refresh.
const fill = (id, ...children) => patch(byId(id), [...html("div", {}, ...children).childNodes]);

// A node with a `data-key` is matched by that, and any other by its place.
function patch(parent, nodes) {
  const key = (node, place) => node.dataset?.key === undefined ? `${node.nodeName} ${place}` : `=${node.dataset.key}`;
  const old = new Map([...parent.childNodes].map((node, place) => [key(node, place), node]));
  const wanted = nodes.map((node, place) => update(old.get(key(node, place)), node));
  const kept = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  wanted.forEach((node, place) => {
    // Moving a node would take its focus away, so the others move around it.
    const hasFocus = node.contains(document.activeElement);
    while (hasFocus && parent.childNodes[place] !== node) parent.childNodes[place].remove();
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function update(old, node) {
  if (!old) return node;
  if (old.isEqualNode(node)) return old;
  if (old instanceof Text) return Object.assign(old, {data: node.data});
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const {name, value} of node.attributes) {
    if (name === "style") old.style.cssText = value;  // the content security policy forbids setting the attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...node.childNodes]);
  return old;
}

// `parts` maps a class to its share of the whole.
function bar(parts) {
  return html("div", {class: "bar"}, ...Object.entries(parts).map(([name, share]) => {
    const part = html("div", {class: name});
    part.style.width = `${Math.min(share, 1) * 100}%`;
    return part;
  }));
}
