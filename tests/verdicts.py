"""Checks that can leave their verdicts on the GPU, since reading each one would make the host wait."""

from contextlib import contextmanager

import torch

_open = []


class Verdicts:
    """Those of the checks inside its `with` block. Outside any, a check fails at once."""

    def __init__(self):
        self.case, self.largest_share = "", 0.0
        self._shares, self._faults = [], []

    def __enter__(self):
        _open.append(self)
        return self

    def __exit__(self, error, *_):
        _open.pop()
        if error is None:
            self.read()

    def add(self, what, verdict):
        """It is whether there is a fault, or the share of its bound that an error takes."""
        (self._faults if verdict.dtype is torch.bool else self._shares).append((self.case + what, verdict))

    def read(self):
        kinds = [kind for kind in (self._shares, self._faults) if kind]
        stacks = [torch.stack([verdict for _, verdict in kind]).double() for kind in kinds]
        numbers = iter(torch.cat(stacks).tolist() if stacks else ())
        shares, faults = ([(what, next(numbers)) for what, _ in k] for k in (self._shares, self._faults))
        self._shares, self._faults = [], []
        self.largest_share = max([self.largest_share, *(share for _, share in shares)])
        lines = [f"{what} is off by {share:.3g} times its bound" for what, share in shares if not share <= 1]
        lines += [what for what, is_fault in faults if is_fault]
        assert not lines, "\n".join(lines)


def _add(what, verdict):
    if _open:
        _open[-1].add(what, verdict)
    else:
        with Verdicts() as verdicts:
            verdicts.add(what, verdict)


@contextmanager
def naming(case):
    """Any failure inside, be it read now or later, names the case."""
    _open[-1].case = f"{case}: "
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case} fails") from error
    finally:
        _open[-1].case = ""


def expect_no(fault, what):
    _add(what, fault)


def expect_equal(found, expected, what):
    expect_no((found != expected).any(), what)


def expect_within(found, exact, bound, what="out"):
    """The bound is positive, and may be one for each element. NaN is within none."""
    assert found.shape == exact.shape, what
    if exact.numel():
        _add(what, (found.detach() - exact.detach()).abs_().div_(bound).amax())


def expect_close(found, exact, rtol, atol, what="out"):
    expect_within(found, exact, exact.detach().abs().mul_(rtol).add_(atol), what)


def expect_near_largest(found, exact, share, least, what="out"):
    """Within a share of the largest exact value, which is taken to be at least `least`."""
    bound = exact.detach().abs().amax().clamp_min_(max(least, 1e-300)).mul_(share) if exact.numel() else 1
    expect_within(found, exact, bound, what)
