// All text reaches the page through here, as text nodes with invisible characters escaped.

// Controls, format and bidirectional marks, odd spaces, and letters that are drawn as nothing.
const UNSEEN = /(?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800\ufffc\u{1d159}]/gu;

// One element for each such character would let a script's output freeze the page.
const MOST_MARKS = 200;
export const MOST_COLOURED = 20_000;

const hex = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");

export const hasUnseen = (text) => text.search(UNSEEN) >= 0;

/** Uses JSON's escapes, so that JSON text keeps its meaning. */
export const escapeUnseen = (text) =>
  text.replace(UNSEEN, (character) =>
    character.replace(/[^]/g, (unit) => `\\u${hex(unit).toLowerCase()}`),
  );

function appendText(parent, text) {
  const found = [...text.matchAll(UNSEEN)];
  if (found.length > MOST_MARKS) return parent.append(escapeUnseen(text));
  let from = 0;
  for (const { 0: character, index } of found) {
    const mark = document.createElement("span");
    mark.className = "unseen";
    mark.title = "An invisible character";
    mark.textContent = `U+${hex(character)}`;
    parent.append(text.slice(from, index), mark);
    from = index + character.length;
  }
  parent.append(text.slice(from));
}

/** Arrays are flattened, and null, undefined, false and "" are left out. */
export function append(parent, ...children) {
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) parent.append(child);
    else if (child || child === 0) appendText(parent, String(child));
  }
  return parent;
}

export function fill(parent, ...children) {
  parent.replaceChildren();
  return append(parent, children);
}

/** `h("a.button", {href, onclick}, "text")`. Attributes come first, and may be left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "value") element.value = value ?? "";
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  return append(element, children);
}
