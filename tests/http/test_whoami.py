from tests.http.answers import ok, refused
from tests.http.serving import client, token


async def test_the_single_user_has_every_scope(http):
    assert await ok(http.get("/whoami")) == {
        "subject": None,
        "tenant": None,
        "scopes": ["approve", "audit", "execute"],
        "mode": "write",
        "policies": [{"name": "shop", "engine": "monty", "approval_ttl": 86400}],
    }


async def test_a_grant_learns_of_its_own_policy_alone(stack):
    grant = token("ana", tenant="acme", policy="bare", mode="read", scopes=["audit"])
    async with client(stack.guarded, grant) as http:
        me = await ok(http.get("/whoami"))
    assert [policy["name"] for policy in me.pop("policies")] == ["bare"]
    assert me == {"subject": "ana", "tenant": "acme", "scopes": ["audit"], "mode": "read"}


async def test_it_needs_a_grant_for_a_loaded_policy(stack, guarded):
    await refused(guarded.get("/whoami"), 401)
    async with client(stack.guarded, token(policy="gone")) as http:
        await refused(http.get("/whoami"), 403)
