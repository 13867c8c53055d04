// What a run did: a timeline of its calls, its writes, and the decisions on them.

import { append, h } from "./dom.js";
import { json } from "./exact.js";
import { count, duration, moment, plural, size, toolName } from "./format.js";
import { badge, bar, card, facts, tag, toneOf } from "./parts.js";

const startOf = (call) => Number(call.start_ms ?? 0);
const lengthOf = (call) => Number(call.duration_ms ?? 0);

export const callName = (call) => [h("code.tool", toolName(call)), h("span.muted", call.call_id)];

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

const WARNINGS = {
  looks_like_error: "Its reply reads as an error.",
  unread_content: "Its reply held more than the script got.",
  shape_changed: "Its reply was one item or none, in place of a list.",
};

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
    call.warnings && h("span.reason", call.warnings.map((kind) => WARNINGS[kind] ?? kind).join(" ")),
  );
  // A run may hold a thousand calls, so arguments are drawn when they are asked for.
  const item = h("details.call", summary);
  item.addEventListener("toggle", () => append(item, details(call)), { once: true });
  return item;
}

export function timeline(calls, title = "Calls") {
  if (!calls.length) return card(title, null, h("p.pad.muted", "No tool was called."));
  const span = calls.reduce((end, call) => Math.max(end, startOf(call) + lengthOf(call)), 0.001);
  return card(
    title,
    plural(calls.length, "call"),
    calls.map((call) => row(call, span)),
  );
}

export function mutationLog({ writes }) {
  const entry = (write) =>
    h(
      "div.entry",
      h("div.row", callName(write), badge(write.status)),
      write.status === "unknown" &&
        h(
          "p",
          "No answer was recorded, so this write may have happened. Ask its server before repeating it.",
        ),
      json(write.arguments),
      facts({
        Sent: write.sent_at && moment(write.sent_at),
        Settled: write.settled_at && moment(write.settled_at),
        "Idempotency key": h("code", write.key),
      }),
    );
  return (
    writes.length > 0 && card("Mutation log", plural(writes.length, "write"), writes.map(entry))
  );
}

const DECISIONS = { waiting: "never decided", approved: "approved, not sent", used: "approved" };

export function approvalLog({ approvals, result }) {
  const calls = new Map(result.calls.map((call) => [call.call_id, call]));
  const entry = ({ call_id, state, decided_at, decided_by, reason }) =>
    h(
      "div.entry",
      h("div.row", callName(calls.get(call_id) ?? { call_id }), badge(state, DECISIONS[state])),
      decided_at &&
        facts({ By: decided_by ?? "the local user", When: moment(decided_at), Reason: reason }),
    );
  const closed = approvals.filter(({ state }) => state !== "waiting" || result.status === "error");
  return closed.length > 0 && card("Decisions", null, closed.map(entry));
}
