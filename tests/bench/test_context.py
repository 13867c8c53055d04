import json

import msgspec
import pytest

from bench.context import jobs
from bench.context.conversations import Conversation, play
from bench.context.counting import Size, measure
from bench.tau2.data import BenchError


async def test_a_large_catalog_costs_a_search_and_the_rows_never_reach_the_model():
    direct, _, code = await play(jobs.overdue_orders(tools=120, rows=300))
    assert len(direct.requests[0]["tools"]) == 120
    assert "ord_000300" in json.dumps(direct.requests)
    assert "ord_000300" not in json.dumps(code.requests)
    assert "search_tools(" in json.dumps(code.requests[1]["messages"])
    assert (len(direct.requests), len(code.requests)) == (2, 4)


async def test_code_execution_wins_one_small_job_and_loses_the_other():
    direct, code = (measure(one, len) for one in await play(jobs.one_product()))
    assert code.read < direct.read / 5
    direct, code = (measure(one, len) for one in await play(jobs.one_call()))
    assert code.turns == direct.turns == 2
    assert code.read > direct.read


async def test_a_script_with_another_answer_gets_no_figure():
    with pytest.raises(BenchError, match="the answers differ"):
        await play(msgspec.structs.replace(jobs.one_call(), scripts=("{}",)))


def test_each_request_counts_whole_and_escapes_do_not():
    question = {"role": "user", "content": "12345"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    result = {"role": "tool", "content": '"a"'}
    requests = [{"tools": [{}], "messages": m} for m in ([question], [question, call, result])]
    size = measure(Conversation("direct", requests, "done"), len)
    assert size == Size(turns=2, definitions=2, peak=13, read=20, written=7)
