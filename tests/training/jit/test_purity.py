"""The reading of bytecode, which differs in each version of Python."""

import dis

import pytest

from kerasish.training.jit import purity


def is_barred(body):
    scope = {}
    exec(f"def outer(cell):\n def call(self, x):\n  {body}\n return call", scope)
    return purity.read(scope["outer"](0).__code__).is_barred


@pytest.mark.parametrize(
    "body",
    [
        "a, b = x, cell; c = a; del a; return c + b",
        "parts = [gain * x for gain in self.gains]; parts[0] = x; parts[1:] = []; del parts[0]",
        "return super().call(x, training=True)",
        "y = x; return (lambda: y)()",
        "with torch.no_grad(): return x",
    ],
)
def test_local_work_is_allowed(body):
    assert not is_barred(body)


@pytest.mark.parametrize(
    "body",
    [
        "self.count += 1",
        "del self.count",
        "global count; count = 1",
        "global count; del count",
        "nonlocal cell; cell = x",
        "nonlocal cell; return [cell := row for row in x]",
        "import random",
        "class Inner: pass",
        "return super().save(x)",
        "match cell:\n   case Settings(draw=draw): return draw(x)",
        "try: return x.item()\n  except ValueError: return x",
    ],
)
def test_reaching_outside_is_barred(body):
    assert is_barred(body)


@pytest.mark.parametrize("name", ["STORE_ELSEWHERE", "DELETE_ELSEWHERE", "LAZY_IMPORT", "LOAD_GLOBAL_PAIR"])
def test_an_instruction_of_a_later_python_is_barred(name, monkeypatch):
    code = (lambda: None).__code__
    unknown = next(dis.get_instructions(code))._replace(opname=name)
    with monkeypatch.context() as patch:
        patch.setattr(dis, "get_instructions", lambda code: [unknown])
        assert purity.read.__wrapped__(code).is_barred
