// What waits for a person: calls to approve or refuse, and a dry run's plan.

import { callName } from "./calls.js";
import { h, hasUnseen } from "./dom.js";
import { json } from "./exact.js";
import { plural, relative, toolName } from "./format.js";
import { badge, drafts, field, notice, tag } from "./parts.js";
import { lineButton } from "./script.js";

export const plannedCalls = ({ result }) =>
  result.calls.filter((call) => call.status === "planned");

/** When a dry run's plan can no longer be applied, or null if its policy is not loaded. */
export function planExpiry(record, me) {
  const policy = me.policies.find(({ name }) => name === record.request.policy);
  if (!policy || !record.ended_at) return null;
  return new Date(Date.parse(record.ended_at) + policy.approval_ttl * 1000);
}

export const canBeApplied = (record, me) =>
  !record.applied_by && plannedCalls(record).length > 0 && planExpiry(record, me) > Date.now();

/** The second click of a double click could land on whichever call has moved under it. */
export function action(selector, text, act) {
  const onclick = (event) => event.detail < 2 && act();
  const onkeydown = (event) => event.repeat && event.key === "Enter" && event.preventDefault();
  return h(`button${selector}`, { type: "button", onclick, onkeydown }, text);
}

function exactArguments(value) {
  const warning = "They are spelt out above by their codes, and are sent as they are.";
  return [
    json(value),
    hasUnseen(JSON.stringify(value)) &&
      notice("warn", "These arguments hold invisible characters", warning),
  ];
}

function decisionForm(runId, pending, act) {
  const key = `${runId}/${pending.call_id}`;
  const oninput = () => drafts.set(key, reason.value);
  const placeholder = "Optional, and kept in the record";
  const reason = h("input", { maxlength: 1000, value: drafts.get(key), placeholder, oninput });
  const decide = (approve) => () => {
    const decision = { call_id: pending.call_id, approve, reason: reason.value.trim() || null };
    const done = `You ${approve ? "approved" : "refused"} ${toolName(pending)} (${pending.call_id})`;
    act("resume", done, { decisions: [decision] });
  };
  return h(
    "footer",
    field("Reason", reason),
    action(".danger", "Refuse", decide(false)),
    action(".primary", "Approve", decide(true)),
  );
}

export function pendingCards({ id, result }, me, act) {
  const calls = new Map(result.calls.map((call) => [call.call_id, call]));
  return result.pending.map((pending) => {
    const call = calls.get(pending.call_id);
    const isOurs = pending.reason === "approval";
    const why = isOurs ? call?.reason : "the client that owns this tool has to answer";
    const cannot = "Deciding needs the scope approve. Secret arguments may be hidden.";
    return h(
      "section.card.decision.warn",
      { "aria-label": `Waiting call ${pending.call_id}` },
      h(
        "header",
        h("h2", h("code.tool", toolName(pending))),
        h("span.muted", pending.call_id),
        call && tag(call.access),
        lineButton(pending.line),
        h("span.aside", "Expires ", relative(pending.expires_at)),
      ),
      why && h("p.why", h("span.muted", "Why it waits: "), why),
      exactArguments(pending.arguments),
      isOurs && (me.may("approve") ? decisionForm(id, pending, act) : h("footer.muted", cannot)),
    );
  });
}

function planFooter(record, me, act, writes) {
  if (record.applied_by) return h("footer.muted", "This plan has been applied.");
  if (!canBeApplied(record, me))
    return h("footer.muted", "This plan can no longer be applied. Run it again.");
  if (!me.may("approve")) return h("footer.muted", "Applying needs the scope approve.");
  return h(
    "footer",
    h(
      "p.muted",
      "The script runs again on fresh reads. A write that is not listed here waits for approval.",
    ),
    action(".primary", `Apply ${writes}`, () =>
      act("apply", "You applied the dry run, as this new run"),
    ),
  );
}

export function planCard(record, me, act) {
  const planned = plannedCalls(record);
  if (!planned.length) return null;
  const writes = plural(planned.length, "write");
  const entry = (call) =>
    h(
      "div.entry",
      h("div.row", callName(call), lineButton(call.line)),
      exactArguments(call.arguments ?? {}),
    );
  return h(
    "section.card.decision.info",
    { "aria-label": "Planned writes" },
    h(
      "header",
      h("h2", "Planned writes"),
      badge("planned", writes),
      canBeApplied(record, me) &&
        h("span.aside", "Expires ", relative(planExpiry(record, me).toISOString())),
    ),
    planned.map(entry),
    planFooter(record, me, act, writes),
  );
}
