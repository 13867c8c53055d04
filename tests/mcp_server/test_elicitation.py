import pytest
from mcp import types

from tests.http.stack import REFUND
from tests.mcp_server.clients import EMAIL, TRANSPORTS, YES, User, connect, run
from toolcell.mcp_server.elicitation import MAX_FORM_TEXT

NO = types.ElicitResult(action="decline")
DISMISS = types.ElicitResult(action="cancel")

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


async def asking(stack, transport, user, code):
    async with connect(stack.local, transport, elicitation_callback=user) as client:
        return await run(client, code)


async def test_each_write_is_put_to_the_user_and_made_once(stack, transport):
    user = User(YES, YES)
    code = f"print({EMAIL}, mcp.shop.send_email(to='b@example.com'))"
    text, failed = await asking(stack, transport, user, code)
    assert (text.startswith("sent sent"), failed) == (True, False)
    assert ["shop.send_email" in user.asked[0], "b@example.com" in user.asked[1]] == [True, True]
    assert stack.written() == ["send_email"] * 2


async def test_gathered_calls_are_decided_one_by_one(stack, transport):
    async def only_b(_context, params):
        return YES if '"b"' in params.message else NO

    code = "await asyncio.gather(send_email(to='a'), send_email(to='b'), return_exceptions=True)\n1"
    await asking(stack, transport, only_b, code)
    assert [write["arguments"]["to"] for write in stack.shop.writes()] == ["b"]


async def test_only_a_plain_yes_approves(stack, transport):
    contents = ({"approve": False}, {"approve": "true"}, {}, None)
    answers = [NO, *(types.ElicitResult(action="accept", content=c) for c in contents)]
    async with connect(stack.local, transport, elicitation_callback=User(*answers)) as client:
        for _ in answers:
            text, failed = await run(client, EMAIL)
            assert ("the user declined" in text, failed) == (True, True)
    assert stack.written() == []


@pytest.mark.parametrize(
    ("answers", "code"),
    [
        ([DISMISS], EMAIL),
        (None, EMAIL),
        ([], REFUND),
        ([], f"mcp.shop.send_email(to='a', body='x' * {MAX_FORM_TEXT})"),
    ],
    ids=["dismissed", "client shows no forms", "needs an approver", "too long to show"],
)
async def test_otherwise_the_model_is_told_to_wait(stack, transport, answers, code):
    user = None if answers is None else User(*answers)
    text, failed = await asking(stack, transport, user, code)
    assert ("get_run" in text, failed, stack.written()) == (True, False, [])
    assert "a@example.com" not in text
    assert user is None or len(user.asked) == len(answers)


async def test_arguments_cannot_disguise_themselves(stack, transport):
    user = User(NO)
    await asking(stack, transport, user, r"mcp.shop.send_email(to='é\u202e\x1b[2K\nok\u2028')")
    assert r'"to": "é\u202e\u001b[2K\nok\u2028"' in user.asked[0]
