import ast

from tests.http.answers import ok
from tests.http.serving import bearer, token


async def test_the_reference_is_plain_text(stack, http):
    async with http.get("/tools") as response:
        assert response.content_type == "text/plain"
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        text = await response.text()
    assert text == (await stack.cell.catalog()).reference()
    assert "refund(" in text
    assert "environment" not in text


async def test_a_budget_overrides_the_policys(stack, http):
    small = await ok(http.get("/tools?budget=0.5KB"))
    assert small == await ok(http.get("/tools?budget=500"))
    assert len(small.encode()) <= 500 < len(await ok(http.get("/tools")))


async def test_a_query_keeps_the_best_matches(http):
    text = await ok(http.get("/tools?query=refund&limit=1"))
    assert "refund(" in text
    assert "whoami" not in text


async def test_json_by_query_or_accept(http):
    listed = await ok(http.get("/tools?format=json"))
    assert listed == await ok(http.get("/tools", headers={"Accept": "application/json"}))
    best = await ok(http.get("/tools?format=json&query=refund&limit=1"))
    assert (listed["policy"], len(best["tools"])) == ("shop", 1)
    assert {tool["name"]: tool["access"] for tool in listed["tools"]}["refund"] == "write"
    assert "refund" in best["tools"][0]["name"]


async def test_stubs_are_python(http):
    tree = ast.parse(await ok(http.get("/tools?format=pyi")))
    assert "refund" in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


async def test_each_grant_sees_only_what_it_may_use(guarded):
    async def seen(**grant):
        text = await ok(guarded.get("/tools", headers=bearer(token(**grant))))
        return ["get_order(" in text, "refund(" in text]

    assert await seen(policy="shop", scopes=["audit"]) == [True, True]
    assert await seen(policy="shop", mode="read") == [True, False]
    assert await seen(policy="bare") == [False, False]
