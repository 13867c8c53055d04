from toolcell.contract import ToolSpec

SCHEMA = {"type": "object", "properties": {"body_json": {"type": "string"}}}


async def test_a_secret_in_a_dict_that_is_sent_as_text_stays_out_of_the_record(make_cell):
    cell = await make_cell()
    paused = await cell.execute(
        "save(body_json={'user': 'ann', 'password': 'hunter2'})",
        client_tools=[ToolSpec(name="save", input_schema=SCHEMA)],
    )
    assert paused.pending[0].arguments == {"body_json": '{"user":"ann","password":"hunter2"}'}
    [call] = (await cell.get(paused.id)).result.calls
    assert call.arguments == {"body_json": '{"user":"ann","password":"[redacted]"}'}
