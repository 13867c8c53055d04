"""Scripts that try to catch a limit and carry on."""

import textwrap


def stubborn(body):
    guarded = textwrap.indent(body, "    ")
    return f"print('before')\ntry:\n{guarded}\nexcept BaseException:\n    pass\nprint('after')"


def assert_stopped_by(limit, result):
    assert (result.status, result.error.kind, result.error.limit) == ("error", "limit", limit)
    assert result.stdout.startswith("before\n")
    assert "after" not in result.stdout
