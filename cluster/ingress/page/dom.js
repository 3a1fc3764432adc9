// Building elements. Strings only ever become text nodes, so nothing that the server says is read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Leaves alone what has not changed, so that text in it can be selected.
export function fill(parent, children) {
  const same = (child, index) => child.isEqualNode(parent.childNodes[index]);
  if (children.length !== parent.childNodes.length || !children.every(same)) parent.replaceChildren(...children);
}

export const count = (number) => Math.round(number).toLocaleString("en");

export function duration(seconds) {
  if (seconds >= 1) return [seconds.toFixed(1), "s"];
  return [(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0), "ms"];
}
