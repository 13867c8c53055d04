// What a run did: its calls in time, its writes, and the decisions on them.

import { append, h } from "./dom.js";
import { json } from "./exact.js";
import { count, duration, moment, plural, size, toolName } from "./format.js";
import { badge, bar, card, facts, table, tag, toneOf } from "./parts.js";

const startOf = (call) => Number(call.start_ms ?? 0);
const lengthOf = (call) => Number(call.duration_ms ?? 0);

function details(call) {
  return [
    facts({
      Line: call.line,
      Started: `at ${duration(startOf(call))}`,
      Read: call.bytes && size(call.bytes),
      Rows: call.rows && count(call.rows) + (call.page ? ", one page" : ""),
    }),
    call.arguments && json(call.arguments),
  ];
}

function row(call, span) {
  const isFailed = ["error", "denied", "unknown"].includes(call.status);
  const summary = h(
    "summary",
    h("span.muted.mono", call.call_id),
    h("span.name", h("code", toolName(call)), call.access === "write" && tag("write")),
    h("span.status", badge(call.status)),
    bar(toneOf(call.status), Math.max(lengthOf(call) / span, 1e-6), startOf(call) / span),
    h("span.figure", lengthOf(call) > 0 && duration(lengthOf(call))),
    isFailed && call.reason && h("span.reason", call.reason),
  );
  // A run may hold a thousand calls, so arguments are drawn when they are asked for.
  const item = h("details.call", summary);
  item.addEventListener("toggle", () => append(item, details(call)), { once: true });
  return item;
}

export function timeline(calls, title = "Calls") {
  if (!calls.length) return card(title, null, h("p.pad.muted", "No tool was called."));
  const span = calls.reduce((end, call) => Math.max(end, startOf(call) + lengthOf(call)), 0.001);
  return card(title, plural(calls.length, "call"), calls.map((call) => row(call, span)));
}

export function mutationLog({ writes }) {
  const entry = (write) =>
    h(
      "div.entry",
      h("div.row", h("code.tool", toolName(write)), badge(write.status), h("span.muted", write.call_id)),
      write.status === "unknown" &&
        h("p", "No answer was recorded, so this write may have happened. Ask its server before repeating it."),
      json(write.arguments),
      facts({
        Sent: write.sent_at && moment(write.sent_at),
        Settled: write.settled_at && moment(write.settled_at),
        "Idempotency key": h("code", write.key),
      }),
    );
  return writes.length > 0 && card("Mutation log", plural(writes.length, "write"), writes.map(entry));
}

export function approvalLog({ approvals, result }) {
  const calls = new Map(result.calls.map((call) => [call.call_id, call]));
  const isOpen = (one) => one.state === "waiting" && result.status !== "error";
  const states = { waiting: "never decided", used: "approved" };
  const rows = approvals
    .filter((one) => !isOpen(one))
    .map((one) => [
      [h("span.muted", one.call_id, " "), calls.has(one.call_id) && h("code", toolName(calls.get(one.call_id)))],
      badge(one.state, one.state === "approved" ? "approved, not sent" : states[one.state]),
      one.decided_at && (one.decided_by ?? "the local user"),
      one.decided_at && moment(one.decided_at),
      one.reason,
    ]);
  const columns = ["Call", "Decision", "By", "When", "Reason"];
  return rows.length > 0 && card("Decisions", null, table("Decisions", columns, rows));
}
