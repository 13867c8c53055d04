"""A result's keys, read as attributes."""


class Field:
    pass


field = Field()


def fields(value, name):
    """`_tc_fields`: for a dict, an object with its key `name` as an attribute. Else `value`."""
    if type(value) is not dict:
        return value
    if name not in value:
        keys = ", ".join([repr(key)[:40] for key in list(value)[:30]]) or "none"
        more = ", ..." if len(value) > 30 else ""
        raise AttributeError(f"'dict' object has no attribute {name!r}. Its keys: {keys}{more}")
    setattr(field, name, value[name])
    return field
