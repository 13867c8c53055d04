// The approvals page: the queue of waiting runs, beside the selected run.

import { get, getRun, poll } from "./api.js";
import { canBeApplied, plannedCalls } from "./decide.js";
import { fill, h } from "./dom.js";
import { plural, relative, toolName } from "./format.js";
import { badge, empty, failure, heading } from "./parts.js";
import { runView, unseenRun } from "./run.js";

const PAGE = 20;
const FRESH_FOR = 60_000;

// A run's summary does not list its waiting calls, so each record is fetched and cached.
let known = new Map();
let pages = 1;

async function describe(line, me, signal) {
  const state = JSON.stringify(line);
  const before = known.get(line.id);
  if (before?.me === me && before.state === state && Date.now() - before.at < FRESH_FOR)
    return before;
  const record = await getRun(line.id, signal).catch((error) => {
    if (error.status !== 404) throw error;
  });
  const pending = record?.result.pending.filter(({ reason }) => reason === "approval") ?? [];
  const isPlan = Boolean(record) && canBeApplied(record, me);
  const calls = isPlan ? plannedCalls(record) : pending;
  return { ...line, me, state, at: Date.now(), isPlan, tools: calls.map(toolName) };
}

async function lines(filter, signal) {
  const found = [];
  let cursor = null;
  for (let page = 0; page < pages; page++) {
    const listing = await get("executions", { ...filter, cursor, limit: PAGE }, signal);
    found.push(...listing.executions);
    cursor = listing.next_cursor;
    if (!cursor) break;
  }
  return { found, hasMore: Boolean(cursor) };
}

async function waiting(me, signal) {
  const lists = await Promise.all([
    lines({ status: "paused" }, signal),
    lines({ mode: "dry_run" }, signal),
  ]);
  const unique = new Map(lists.flatMap(({ found }) => found).map((line) => [line.id, line]));
  const called = [...unique.values()].filter((line) => line.tool_calls > 0);
  const items = await Promise.all(called.map((line) => describe(line, me, signal)));
  known = new Map(items.map((item) => [item.id, item]));
  return {
    items: items.filter(({ tools }) => tools.length),
    hasMore: lists.some((list) => list.hasMore),
  };
}

function queueItem({ id, tools, isPlan, subject, created_at }, selected) {
  return h(
    "a.item",
    { href: `#/approvals/${id}`, "aria-current": id === selected && "true" },
    h("code.tool", [...new Set(tools)].join(", ")),
    isPlan ? badge("planned", "dry run") : badge("waiting", plural(tools.length, "call")),
    h("span.muted", subject && [h("bdi", subject), " · "], relative(created_at)),
  );
}

export async function approvalsPage({ me, id, signal }) {
  let queue = await waiting(me, signal);
  let selected = id || queue.items[0]?.id;
  let drawn;
  const list = h("nav.queue", { "aria-label": "Waiting runs" });
  const trouble = h("div.news");
  const detail = h("div");

  function drawQueue() {
    const state = JSON.stringify([
      queue.items.map(({ id, tools }) => [id, tools]),
      queue.hasMore,
      selected,
    ]);
    if (state === drawn) return;
    drawn = state;
    const focused = list.querySelector("a:focus")?.hash;
    const onclick = () => {
      pages += 1;
      refresh();
    };
    fill(
      list,
      queue.items.map((item) => queueItem(item, selected)),
      !queue.items.length &&
        h("p.muted", queue.hasMore ? "Nothing recent waits." : "The queue is empty."),
      queue.hasMore && h("button", { type: "button", onclick }, "Look further back"),
    );
    [...list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
    document.title = `${queue.items.length ? `(${queue.items.length}) ` : ""}Approvals · Toolcell`;
  }

  async function drawDetail() {
    if (!selected) {
      const text =
        "A call that needs approval, or a dry run with planned writes, appears here by itself.";
      return fill(detail, h("div.card", empty("Nothing is waiting", text)));
    }
    // So that a reload, or a new token, comes back to this run and not to a newer one.
    if (!signal.aborted) history.replaceState(null, "", `#/approvals/${selected}`);
    const onChange = (changed) => {
      known.delete(changed);
      refresh();
    };
    const show = (record) => runView(record, { me, signal, brief: true, onChange });
    fill(detail, await getRun(selected, signal).then(show, unseenRun));
  }

  async function refresh() {
    try {
      queue = await waiting(me, signal);
      if (!selected && queue.items.length) {
        selected = queue.items[0].id;
        await drawDetail();
      }
      drawQueue();
      fill(trouble);
    } catch (error) {
      fill(trouble, failure(error));
    }
  }

  await drawDetail();
  drawQueue();
  poll(refresh, 5, signal);
  return h("div.list-and-detail", h("div.stack", heading("Approvals"), list, trouble), detail);
}
