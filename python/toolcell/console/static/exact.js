// JSON with exact numbers. A double would change the account number 9007199254740993.

import { MOST_COLOURED, append, escapeUnseen, h } from "./dom.js";
import { count } from "./format.js";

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

/** A number that JavaScript would change keeps its source text, also when it is sent back. */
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
    append(
      into,
      h(typeof value === "string" ? "span.string" : "span.number", JSON.stringify(value)),
    );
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

/** Splits long text, so that the browser lays out only the visible pieces. */
function compact(text) {
  const pieces = escapeUnseen(text)
    .match(/[^]{1,4000}/gu)
    .map((piece) => h("span.lazy", piece));
  const about = `This is long, at ${count(text.length)} characters. Scroll to read all of it.`;
  return h("div.json.long", h("p.notice.warn", about), h("pre", { tabindex: 0 }, pieces));
}

/** Never truncates, since an approver must see the whole value. */
export function json(value) {
  const text = JSON.stringify(value);
  if (text.length > MOST_COLOURED) return compact(text);
  const block = h("pre.json");
  write(block, value, "");
  return block;
}
