"""Model mode from its command line. Doubles play the agent, the customer and the judge."""

import json
import re

import pytest

from bench.tau2.commands import run
from bench.tau2.estimates import mean, pass_hat, rate
from tests.bench.sample import CALLS, CANCEL
from tests.bridge.model_double import NAME, ModelDouble, Reply, call, failure, script


def wish(body):
    return re.search(r"wish:(\w+)", json.dumps(body["messages"]))[1]


def customer(body):
    return Reply(f"wish:{wish(body)}" if len(body["messages"]) == 2 else "Thanks. ###STOP###")


def acting(body, calls):
    if body["tools"][0]["function"]["name"] != "execute_python":
        return Reply(calls=[call(name, **arguments) for name, arguments in calls], tokens=(100, 10))
    lines = (f"try: mcp.retail.{n}(**{a!r})\nexcept ToolError: pass\n" for n, a in calls)
    return Reply(calls=[script("".join(lines))], tokens=(40, 20))


def agent(body):
    if body["messages"][-1]["role"] == "user" and CALLS[wish(body)]:
        return acting(body, CALLS[wish(body)])
    return Reply("That is 1,000 done.", tokens=(7, 3))


class Bench:
    def __init__(self, data, out, agent, others):
        self.data, self.out, self.agent, self.others = data, out, agent, others

    def run(self, *options):
        models = [f"--model={NAME}", f"--model-url={self.agent.url}", "--concurrency=1"]
        others = [f"--customer-url={self.others.url}", "--trials=1"]
        return run(
            ["model", f"--data={self.data}", f"--out={self.out}", *models, *others, *options]
        )

    def judged(self, *options):
        return self.run(f"--judge={NAME}", f"--judge-url={self.others.url}", *options)

    def trial(self, name):
        return json.loads((self.out / "trials" / f"{name}.json").read_text())

    def figures(self):
        report = json.loads((self.out / "report.json").read_text())
        measures = [m for group in (*report["passes"].values(), report["costs"]) for m in group]
        return {m["title"]: tuple(arm["value"] for arm in m["arms"].values()) for m in measures}


@pytest.fixture
async def bench(data, tmp_path):
    async with ModelDouble(fallback=agent) as model, ModelDouble(fallback=customer) as others:
        yield Bench(data, tmp_path / "out", model, others)


async def test_both_arms_are_scored_costed_and_drawn(bench, capsys):
    # The first trial is direct: it gives up, so that one of this task's two trials fails.
    bench.agent.plan(Reply("No.", tokens=(7, 3)))
    assert await bench.run("--trials=2") == 0
    figures = bench.figures()
    assert figures["pass^1, database match"] == (7 / 8, 1)
    assert figures["pass^2, database match"] == (3 / 4, 1)
    assert figures["Input tokens"] == (7 + 100 * 5 / 8, 7 + 40 * 6 / 8)
    assert figures["Output tokens"] == (3 + 10 * 5 / 8, 3 + 20 * 6 / 8)
    assert figures["Model turns"] == (1 + 5 / 8, 1 + 6 / 8)
    assert figures["Tool calls"] == (6 / 8, 1)
    assert bench.trial("direct-cancel-1")["wrong_rows"] == ["orders/#P"]
    assert bench.trial("bridge-ask-1")["not_said"] == []
    out, err = capsys.readouterr()
    assert "Tasks that also need a judge (1): return. None was given" in out
    assert "[16/16]" in err
    assert (bench.out / "report.png").read_bytes().startswith(b"\x89PNG")
    assert all("Be kind." in body["messages"][0]["content"] for body in bench.agent.requests)
    assert "payment_history" not in json.dumps(bench.others.requests)
    assert "Why you are here" not in json.dumps(bench.agent.requests)


@pytest.mark.parametrize("arm", ["direct", "bridge"])
async def test_a_later_turn_has_the_earlier_results_and_the_same_database(bench, arm):
    look = "get_order_details", {"order_id": "#P"}
    if arm == "bridge":
        first = Reply(calls=[script("cancel_pending_order('#P', 'no longer needed')")])
        second = Reply(calls=[script("get_order_details('#P')")])
    else:
        first, second = (Reply(calls=[call(name, **given)]) for name, given in (CANCEL, look))
    bench.agent.plan(first, Reply("Cancelled."), second, Reply("Yes."))
    bench.others.plan(Reply("Cancel it."), Reply("Sure?"), Reply("###TRANSFER###"))
    assert await bench.run(f"--arm={arm}", "--engine=monty", "--tasks", "cancel") == 0
    seen = [m["content"] for m in bench.agent.requests[-1]["messages"] if m["role"] == "tool"]
    assert ['"cancelled"' in text for text in seen] == [True, True]
    trial = bench.trial(f"{arm}-cancel-1")
    assert (trial["ending"], trial["wrong_rows"]) == ("transfer", [])
    assert (trial["cost"]["steps"], trial["cost"]["warnings"]) == (8, [])


async def test_a_fault_is_not_scored_and_a_rerun_plays_only_that_trial(bench, capsys):
    bench.agent.plan(failure(400, "tool choice needs a parser"))
    options = "--arm=direct", "--tasks", "swap", "ask"
    assert await bench.run(*options) == 1
    assert bench.figures()["pass^1, database match"] == (1,)
    assert "Left out, with unfinished trials (1): swap" in capsys.readouterr().out
    bench.agent.reset()
    assert await bench.run(*options) == 0
    assert {wish(body) for body in bench.agent.requests} == {"swap"}
    assert await bench.run(*options, '--fields={"temperature": 1}') == 2
    assert "give another --out" in capsys.readouterr().err


async def test_a_judge_can_be_added_later_and_must_answer_in_form(bench, capsys):
    options = "--tasks", "return", "ask"
    assert await bench.run(*options) == 0
    bench.agent.reset()
    bench.others.reset()
    yes, no = (Reply(f'```json\n{{"verdicts": [{{"met": {m}}}]}}\n```') for m in ("true", "false"))
    bench.others.plan(yes, Reply('{"verdicts": []}'), no)
    assert await bench.judged(*options) == 1
    assert "the judge gave 0 verdicts" in capsys.readouterr().err
    assert await bench.judged(*options) == 0
    assert bench.figures()["pass^1, with judge double"] == (1, 0.5)
    assert bench.figures()["pass^1, database match"] == (1, 1)
    assert bench.agent.requests == []
    assert "mcp.retail.return_delivered" in bench.others.requests[-1]["messages"][1]["content"]


@pytest.mark.parametrize(
    ("after", "ending"),
    [
        (lambda body: acting(body, [CANCEL] * 10), "too_many_errors"),
        (failure(400, "This model's maximum context length is 8 tokens."), "context_overflow"),
        (Reply("Well", finish="length"), "reply_cut_off"),
    ],
)
async def test_the_right_database_scores_nothing_after_a_cut_off(bench, after, ending):
    def then(body):
        results = sum(message["role"] == "tool" for message in body["messages"])
        if not results:
            return acting(body, [CANCEL])
        if not callable(after):
            return after
        return after(body) if results == 1 else Reply("Done.")

    bench.agent.fallback = then
    assert await bench.run("--tasks", "cancel") == 0
    for arm in ("direct", "bridge"):
        trial = bench.trial(f"{arm}-cancel-1")
        assert (trial["ending"], trial["wrong_rows"]) == (ending, [])
    assert bench.figures()["pass^1, database match"] == (0, 0)


async def test_an_endless_chat_is_cut_off_and_uncounted_tokens_are_not_reported(bench):
    bench.agent.plan(Reply(calls=[("calculate", "{oops"), call("nothing")]))
    bench.agent.fallback = Reply("Anything else?", counted=False)
    bench.others.fallback = Reply("Yes.")
    assert await bench.run("--arm=direct", "--tasks", "ask") == 0
    trial = bench.trial("direct-ask-1")
    assert (trial["ending"], trial["not_said"]) == ("max_steps", ["1000"])
    assert (trial["cost"]["steps"], trial["cost"]["failed_calls"]) == (200, 2)
    assert "Input tokens" not in bench.figures()


async def test_a_refused_key_stops_the_run_and_goes_nowhere_else(bench, capsys, monkeypatch):
    monkeypatch.setenv("TAU2_MODEL_KEY", "the-agents-key")
    bench.agent.key = "another"
    assert await bench.run() == 1
    out, err = capsys.readouterr()
    assert "Stopped after 5 faults" in err
    assert "the-agents-key" not in err + json.dumps(bench.others.headers)
    assert out == ""


def test_estimates():
    assert [pass_hat(3, 4, k) for k in (1, 2, 3, 4)] == [0.75, 0.5, 0.25, 0]
    assert rate([1] * 5 + [0] * 5).interval == pytest.approx((0.2366, 0.7634), abs=1e-4)
    assert rate([1] * 10).interval == pytest.approx((0.7225, 1), abs=1e-4)
    assert mean(range(100)).interval == pytest.approx((43.8, 55.2), abs=0.5)
    assert mean([3]).interval is None
