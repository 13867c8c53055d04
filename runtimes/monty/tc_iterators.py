"""Lazy iteration, and builtins whose callbacks may wait for the host."""

import itertools


class Scan:
    """Stops a comprehension where `any`, `all` or `next` would stop its generator."""

    def __init__(self, decisive):
        self.decisive = decisive
        self.done = False

    def put(self, value):
        self.done = self.decisive is None or bool(value) is self.decisive
        return value

    def over(self, source):
        return Until(self, iter(source))


class Lazy:
    def __iter__(self):
        return self


class Until(Lazy):
    def __init__(self, scan, source):
        self.scan = scan
        self.source = source

    def __next__(self):
        if self.scan.done:
            raise StopIteration
        return next(self.source)


class Enumerate(Lazy):
    def __init__(self, iterable, start=0):
        self.source = iter(iterable)
        self.index = start - 1

    def __next__(self):
        self.index += 1
        return self.index, next(self.source)


class Map(Lazy):
    def __init__(self, function, *sources):
        self.function = function
        self.sources = [iter(source) for source in sources]

    def __next__(self):
        return self.function(*[next(source) for source in self.sources])


class Zip(Lazy):
    def __init__(self, *sources, strict=False):
        self.sources = [iter(source) for source in sources]
        self.strict = strict

    def __next__(self):
        row = []
        for source in self.sources:
            item = next(source, self)
            if item is self:
                self.check(len(row))
                raise StopIteration
            row.append(item)
        return tuple(row)

    def check(self, ended):
        if self.strict and ended:
            _uneven(ended, "shorter")
        for index in range(1, len(self.sources) if self.strict else 0):
            if next(self.sources[index], self) is not self:
                _uneven(index, "longer")


def _uneven(index, how):
    others = "argument 1" if index == 1 else f"arguments 1-{index}"
    raise ValueError(f"zip() argument {index + 1} is {how} than {others}")


def zip_now(*sources, strict=False):
    return iter([row for row in Zip(*sources, strict=strict)])  # noqa: C416


def any_of(source):
    for item in source:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(source):
    for item in source:  # noqa: SIM110
        if not item:
            return False
    return True


def once(items):
    return iter(items)


def map_now(function, *sources):
    return iter([item for item in Map(function, *sources)])  # noqa: C416


def filter_now(function, source):
    return iter([item for item in source if (item if function is None else function(item))])


def islice(source, *bounds):
    end = bounds[0] if len(bounds) == 1 else bounds[1]
    items = []
    if end != 0:
        for item in source:
            items.append(item)
            if len(items) == end:
                break
    return itertools.islice(items, *bounds)


def keyed(builtin):
    """`sorted`, `min` or `max`, with the keys worked out first."""

    def choose(*args, key=None, **options):
        items = list(args[0] if len(args) == 1 else args)
        if key is None or not items:
            return builtin(items, **options)
        keys = [key(item) for item in items]
        chosen = builtin(range(len(items)), key=lambda index: keys[index], **options)
        return [items[index] for index in chosen] if builtin is sorted else items[chosen]

    return choose
