// JSON as it was sent. A double would turn 9007199254740993 into another account's number.

import { append, h } from "./dom.js";

export const isSupported = typeof JSON.rawJSON === "function";

class Spelt extends Number {
  constructor(source) {
    super(source);
    this.source = source;
  }

  toString() {
    return this.source;
  }

  toJSON() {
    return JSON.rawJSON(this.source);
  }
}

/** A number that JavaScript would spell differently keeps its spelling, also when sent on. */
export function parse(text) {
  return JSON.parse(text, (_key, value, { source }) =>
    typeof value === "number" && String(value) !== source ? new Spelt(source) : value,
  );
}

export const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !(value instanceof Spelt);

function write(into, value, indent) {
  const isList = Array.isArray(value);
  if (!isList && !isObject(value)) {
    append(into, h(typeof value === "string" ? "span.string" : "span.number", JSON.stringify(value)));
    return;
  }
  const entries = Object.entries(value);
  append(into, isList ? "[" : "{");
  entries.forEach(([key, item], index) => {
    append(into, `${index ? "," : ""}\n${indent}  `);
    if (!isList) append(into, h("span.key", JSON.stringify(key)), ": ");
    write(into, item, `${indent}  `);
  });
  append(into, `${entries.length ? `\n${indent}` : ""}${isList ? "]" : "}"}`);
}

/** The whole value, never folded or cut: what is left out cannot be judged. */
export function json(value) {
  const block = h("pre.json");
  write(block, value, "");
  block.normalize();
  return block;
}
