// How a run ended, and what it gave back.

import { h } from "./dom.js";
import { json } from "./exact.js";
import { card, notice } from "./parts.js";

export function problems({ error, warnings }) {
  const where = error?.line ? `, line ${error.line}` : "";
  return [
    error && notice("bad", `Error: ${error.kind}${where}`, error.message, error.hint),
    warnings.map(({ kind, message }) =>
      notice(kind === "dry_run" ? "info" : "warn", `Warning: ${kind}`, message),
    ),
  ];
}

export function outputCard({ stdout, stderr, result, truncated }, title = "Output") {
  const parts = [
    stdout && [h("h3", "Printed"), h("pre.stdout", stdout)],
    result !== null && [h("h3", "Result"), json(result)],
    stderr && [h("h3", "Standard error"), h("pre.stderr", stderr)],
  ];
  return parts.some(Boolean) && card(title, truncated && "cut at the output limit", parts);
}
