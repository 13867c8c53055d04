"""The part of `operator` that scripts use for keys and folds."""


def itemgetter(key, *more):
    if more:
        return lambda value: tuple([value[one] for one in (key, *more)])
    return lambda value: value[key]


def _follow(value, path):
    for name in path.split("."):
        value = getattr(value, name)
    return value


def attrgetter(path, *more):
    if more:
        return lambda value: tuple([_follow(value, one) for one in (path, *more)])
    return lambda value: _follow(value, path)


def add(a, b):
    return a + b


def sub(a, b):
    return a - b


def mul(a, b):
    return a * b


def truediv(a, b):
    return a / b
