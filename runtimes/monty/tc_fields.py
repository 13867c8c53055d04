"""A result's keys, read as attributes."""


class Field:
    pass


field = Field()


def fields(value, name):
    """`_tc_fields`: for a dict, an object with its key `name` as an attribute. Else `value`."""
    if type(value) is not dict:
        return value
    if name not in value:
        # Other keys may be data.
        named = [k for k in list(value)[:30] if type(k) is str and len(k) < 32 and k.isidentifier()]
        keys = ", ".join([repr(key) for key in named] + ["..."] * (len(value) > len(named)))
        raise AttributeError(f"'dict' object has no attribute {name!r}. Its keys: {keys or 'none'}")
    setattr(field, name, value[name])
    return field
