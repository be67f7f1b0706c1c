"""Random programs and edits: whenever an edit changes what a job returns, it changes the job's code inputs."""

import builtins
import random
import re
import types
from pathlib import Path

import pytest

from expkit.config import reach
from expkit.config.code import File

# Each defines `{name}()`, whose value depends on `{inner}()`. Every digit after `+ ` can be edited.
FORMS = {
    "call": "def {name}():\n    return {inner}() + 1",
    "alias": "{name}_to = {inner}\n{name} = {name}_to",
    "lambda": "{name} = lambda: {inner}() + 1",
    "default": "def {name}(f={inner}, n=0 + 1):\n    return f() + n",
    "evaluated default": "def {name}(n={inner}() + 1):\n    return n",
    "decorator": (
        "def {name}_twice(f):\n    return lambda: 2 * f() + 1\n@{name}_twice\ndef {name}():\n    return {inner}() + 1"
    ),
    "method": (
        "class {name}_A:\n    n = 0 + 1\n    def get(self):\n        return {inner}() + self.n\n"
        "class {name}_B({name}_A):\n    @property\n    def value(self):\n        return self.get() + 1\n"
        "def {name}():\n    return {name}_B().value"
    ),
    "table": "def {name}_x():\n    return {inner}() + 1\n{name}_T = dict(x={name}_x)\n{name} = lambda: {name}_T['x']()",
    "registry": (
        "{name}_R = []\ndef register(f):\n    {name}_R.append(f)\n    return f\n"
        "@register\ndef {name}_x():\n    return {inner}() + 1\ndef {name}():\n    return sum(f() for f in {name}_R)"
    ),
    "registry of methods": (
        "{name}_R = []\ncache = {name}_R.append\nclass {name}_A:\n    @cache\n    def x():\n        return 0 + 1\n"
        "def {name}():\n    return {name}_R[0]() + {inner}()"
    ),
    "subclass registry": (
        "class {name}_A:\n    all = []\n    def __init_subclass__(cls):\n        cls.all.append(cls)\n"
        "class {name}_B({name}_A):\n    n = 0 + 1\ndef {name}():\n    return {name}_A.all[0].n + {inner}()"
    ),
    "subclasses": (
        "class {name}_A:\n    pass\nclass {name}_B({name}_A):\n    n = 0 + 1\n"
        "def {name}():\n    return {name}_A.__subclasses__()[0].n + {inner}()"
    ),
    "default's effect": ("{name}L = []\ndef {name}_x(n={name}L.append(0 + 1)):\n    pass\n{name} = lambda: {name}L[0]"),
    "effect of a class": "{name}L = [0]\nclass {name}A:\n    {name}L[0] = {inner}() + 1\n{name} = lambda: {name}L[0]",
    "conditional": "if 0 + 1 < 2:\n    {name} = {inner}\nelse:\n    def {name}():\n        return -1",
    "globals": "def {name}_x():\n    return {inner}() + 1\ndef {name}():\n    return globals()['{name}' + '_x']()",
    "closure": "def {name}_make(n):\n    return lambda: {inner}() + n\n{name} = {name}_make(0 + 1)",
}
# Each makes `{inner}` of `{module}` available as `{name}`.
IMPORTS = {
    "from": "from {module} import {inner} as {name}",
    "module": "import {module} as {name}_m\ndef {name}():\n    return {name}_m.{inner}()",
    "late": "def {name}():\n    from {module} import {inner} as f\n    return f()",
    "try": "try:\n    from absent import {name}\nexcept ImportError:\n    from {module} import {inner} as {name}",
    "star": "from {module} import *\n{name} = {inner}",
    "getattr": "import {module}\ndef {name}():\n    return getattr({module}, '{inner}')()",
    "computed": "import {module}\ndef {name}():\n    return getattr({module}, '{inner}'.strip())()",
}


def program(chance):
    """Returns three modules, each with a chain of definitions that the job may or may not use."""
    texts, known = {}, []
    for module in ("low", "middle", "top"):
        parts, own = [f"def {module}0():\n    return 0 + 1"], [f"{module}0"]
        for number in range(1, 5):
            name = f"{module}{number}"
            if known and chance.random() < 0.4:
                other, inner = chance.choice(known)
                parts.append(chance.choice([*IMPORTS.values()]).format(name=name, inner=inner, module=other))
            else:
                parts.append(chance.choice([*FORMS.values()]).format(name=name, inner=chance.choice(own)))
            own.append(name)
        texts[module] = "\n".join(parts) + "\n"
        known += [(module, name) for name in own]
    texts["top"] += f"def job():\n    return {chance.choice(own)}()\n"
    return texts


def result(texts):
    modules = {}

    def load(name, *arguments):
        if name not in texts:
            raise ImportError(name)
        if name not in modules:
            modules[name] = module = types.ModuleType(name)
            module.__builtins__ = {**vars(builtins), "__import__": load}
            exec(texts[name], vars(module))
        return modules[name]

    return load("top").job()


def digests(texts):
    files = tuple(File(name, Path(f"{name}.py"), text.encode()) for name, text in texts.items())
    return {name: own.training.value for name, own in reach.divided(files, frozenset({("top", "job")})).items()}


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)])
def test_an_edit_that_changes_the_result_changes_the_digest(seeds):
    changed = spared = 0
    for seed in seeds:
        texts = program(chance := random.Random(seed))
        before, counted = result(texts), digests(texts)
        places = [(name, found.end()) for name, text in texts.items() for found in re.finditer(r"\+ 1", text)]
        for name, end in places:
            edited = texts | {name: f"{texts[name][: end - 1]}{chance.randint(2, 9)}{texts[name][end:]}"}
            if result(edited) != before:
                changed += 1
                assert digests(edited) != counted, f"Seed {seed}, {name}:\n{edited[name]}"
            elif chance.random() < 0.2:
                spared += digests(edited) == counted
    assert changed > len(seeds) and spared > len(seeds) / 10


@pytest.mark.parametrize(
    ("used", "counts"),
    [
        ("from low import helper, used\nalias = helper\ndef job():\n    return used()", False),
        ("import low\ndef job(model):\n    return model.eval(), getattr(low, 'used')", False),
        ("import low\ndef job():\n    return 1\nif __name__ == '__main__':\n    low.helper()", False),
        ("import functools, low\n@functools.cache\ndef other():\n    low.helper()\ndef job():\n    return 1", False),
        ("import low, library\ndef job():\n    return library.run(low)", True),
        ("import low, pickle\ndef job(file):\n    return pickle.load(file)", True),
        ("import low, library\nclass Data(library.Builder):\n    get = low.helper\ndef job():\n    return 1", True),
    ],
)
def test_a_helper_counts_only_where_it_can_be_reached(used, counts):
    low = "def used():\n    return 1\ndef helper():\n    return 2\n"
    assert (digests({"low": low, "top": used}) != digests({"low": low.replace("2", "3"), "top": used})) == counts
