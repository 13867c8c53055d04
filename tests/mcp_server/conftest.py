from tests.http.stack import shared_stack, stack

__all__ = ["shared_stack", "stack"]
