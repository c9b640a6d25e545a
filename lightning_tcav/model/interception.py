"""Seeing a method's calls on one object, class or module. Several watchers can do so at once, and stop in any order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

Method = Callable[..., object]
Interceptor = Callable[..., object]  # interceptor(method, *args), which calls the method and returns its result.


class _Intercepted:
    def __init__(self, method: Method, is_own_attribute: bool) -> None:
        self.method, self.is_own_attribute = method, is_own_attribute
        self.__wrapped__ = getattr(method, "__wrapped__", method)  # Lightning reads a step's signature from this.
        self.interceptors: list[Interceptor] = []

    def __get__(self, instance: object, _owner: type) -> Method:
        """On a class, it is bound to the instance as the method was."""
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        call = self.method
        for interceptor in self.interceptors:
            call = partial(interceptor, call)
        return call(*args, **kwargs)


@contextmanager
def intercepting(owner: object, name: str, interceptor: Interceptor) -> Iterator[None]:
    stand_in = getattr(owner, name)
    if not isinstance(stand_in, _Intercepted):
        stand_in = _Intercepted(stand_in, name in vars(owner))
        setattr(owner, name, stand_in)
    stand_in.interceptors.append(interceptor)
    try:
        yield
    finally:
        stand_in.interceptors.remove(interceptor)
        if not stand_in.interceptors:
            setattr(owner, name, stand_in.method) if stand_in.is_own_attribute else delattr(owner, name)


def unintercepted(owner: object, name: str) -> Method:
    """The method itself, for our own calls."""
    method: Method = getattr(owner, name)
    return method.method if isinstance(method, _Intercepted) else method
