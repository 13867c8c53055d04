"""The part of `contextlib` that needs no generators."""

from tc_errors import arrived, guard, matches


class suppress:
    def __init__(self, *kinds):
        self._kinds = kinds

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if error is None:
            return False
        guard(error)
        return matches(arrived(error), self._kinds)


class nullcontext:
    def __init__(self, enter_result=None):
        self.enter_result = enter_result

    def __enter__(self):
        return self.enter_result

    def __exit__(self, kind, error, traceback):
        pass
