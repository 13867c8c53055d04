"""Small catalogs under real policies."""

from toolcell.catalog import Catalog
from toolcell.contract import Skill, ToolSpec
from toolcell.policy import parse_policy

STR, INT = {"type": "string"}, {"type": "integer"}
SKILL = Skill(
    name="overdue",
    description="Total the unpaid invoices.",
    input_schema={"type": "object", "properties": {"days": INT}, "required": ["days"]},
    returns="dict",
    source="def overdue(days): ...",
)


def record(properties, required=()):
    return {"type": "object", "properties": properties, "required": list(required)}


def spec(name, properties=None, required=(), *, schema=None, **rest):
    return ToolSpec(name=name, input_schema=schema or record(properties or {}, required), **rest)


def policy(*servers, rules='read = ["*"]', top=""):
    tables = (f'[servers."{name}"]\nurl = "http://127.0.0.1:9/mcp"\n{rules}\n' for name in servers)
    return parse_policy(f"version = 1\n{top}\n{''.join(tables)}")


def catalog(*specs, rules='read = ["*"]', top="", **options):
    return Catalog(policy("s", rules=rules, top=top), {"s": specs}, **options)


def tool(properties=None, required=(), *, schema=None, rules='read = ["*"]', **rest):
    return catalog(spec("t", properties, required, schema=schema, **rest), rules=rules).tools[0]


def doubling(keyword, levels):
    """A few lines of schema that name 2 ** levels subschemas."""

    def twice(n):
        below = {"$ref": f"#/$defs/n{n + 1}"}
        if keyword == "properties":
            return record({"a": below, "b": dict(below)})
        return {keyword: [below, dict(below)]}

    definitions = {f"n{n}": twice(n) for n in range(levels)} | {f"n{levels}": INT}
    return record({"x": {"$ref": "#/$defs/n0"}}) | {"$defs": definitions}


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner
