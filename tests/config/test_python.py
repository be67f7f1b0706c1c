"""Where Python code meets the config: registration, plain gin, and values that a caller overrides."""

import functools
import sys

import gin
import keras
import pytest

import expkit
from expkit import UsageError
from tests.config.configs import digest, extend, load, loading, refusal, values, write

PLAIN = """
    import gin

    gin.constant("plain.FIRST", lambda: 1)
    gin.constant("plain.SECOND", lambda: 2)
    gin.constant("plain.SEED", 11)

    @gin.configurable
    def helper(size: int = 1, other=None):
        return size, other

    @gin.configurable(denylist=["secret"])
    def guarded(size=gin.REQUIRED, secret=2):
        return size

    @gin.configurable
    class Thing:
        def __init__(self, size=1):
            self.size = size
"""


def idle(checked):
    """What no call has received, leaving out the experiment itself, which these tests do not build."""
    return [message for message in checked.unconsumed() if "gin_configs" not in message]


@pytest.fixture
def plain():
    write("plain.py", PLAIN)
    files = extend("import plain")
    load(files=files)
    return sys.modules["plain"], functools.partial(loading, files=files)


def test_a_plain_configurable_gets_its_value_and_it_is_stored(plain):
    module, using = plain
    with using("helper.size = 1e1") as checked:
        assert "never calls plain.helper" in idle(checked)[0]
        assert module.helper() == (10, None)
        assert idle(checked) == []
        assert "plain.helper.other = None\nplain.helper.size = 10" in checked.text(defaults=True)
    assert module.helper() == (1, None)
    assert digest("import plain", "helper.size = 2") != digest()


@pytest.mark.parametrize(("binding", "arguments"), [("helper.size = 2", [None]), ("typo/helper.size = 2", [])])
def test_a_plain_binding_that_no_call_receives_is_reported(plain, binding, arguments):
    module, using = plain
    with using(binding) as checked:
        module.helper(*arguments)
        assert idle(checked)[0].startswith(f'--gin_bindings="{binding}"')


def test_plain_scopes_inherit_and_leave_other_calls_alone(plain):
    module, using = plain
    with using("inner/helper.other = 'x'", "helper.size = 2") as checked:
        assert module.helper() == (2, None)
        with gin.config_scope("inner"):
            assert module.helper() == (2, "x")
        assert idle(checked) == []


def test_references_are_evaluated_for_each_call_and_singletons_once(plain):
    module, using = plain
    bindings = ["helper.other = [@Thing(), @one/singleton()]", "one/singleton.constructor = @Thing", "Thing.size = 5"]
    with using(*bindings) as checked:
        first, second = module.helper()[1], module.helper()[1]
        assert [thing.size for thing in first] == [5, 5]
        assert (first[0] is second[0], first[1] is second[1]) == (False, True)
        assert idle(checked) == []
        write("stored.gin", checked.text(defaults=True))
    assert values(load(files=["stored.gin"])) == values(checked)
    with using(*bindings):
        assert module.helper()[1][1] is not first[1]
    assert "has no effect" in refusal("import plain", *bindings, "two/singleton.constructor = @Thing")


def test_constants_are_stored_by_name(plain):
    module, using = plain
    with using("helper.other = %FIRST", "Experiment.seed = %plain.SEED") as checked:
        assert (module.helper()[1](), checked.root().seed) == (1, 11)
        assert values(checked)["plain.helper.other"] == "%plain.FIRST"
        assert "plain.helper.other = %FIRST" in checked.text(defaults=False)
    assert digest("import plain", "helper.other = %FIRST") != digest("import plain", "helper.other = %SECOND")


def test_a_denied_parameter_is_refused(plain):
    assert "plain.guarded.secret" in refusal("import plain", "guarded.secret = 1")


def test_bindings_given_to_gin_itself_are_refused(plain):
    _, using = plain
    gin.bind_parameter("plain.helper.other", object())
    assert "plain.helper.other was bound from Python" in refusal()
    with using() as checked:
        gin.bind_parameter("plain.helper.size", 3)
        assert "plain.helper.size was bound from Python" in idle(checked)[0]


def test_a_caller_cannot_override_a_bound_value():
    encoder = load(files=extend("model.convnet.pooling = 'flatten'")).root.arguments["task"].value.arguments["encoder"]
    with pytest.raises(UsageError, match=r"mine.gin:2: model.convnet.pooling would be overridden"):
        encoder.value((8, 8, 1), pooling=None)


def test_a_missing_value_is_reported_where_its_component_was_chosen():
    with pytest.raises(UsageError, match=r"mine.gin:2: dataset.npz.path is required"):
        load(files=extend("Experiment.train_data = @dataset.npz")).root().train_data()


def test_a_keras_optimizer_registers_in_one_line():
    write("lion.py", "import expkit, keras\nexpkit.register('optimizer', 'lion')(keras.optimizers.Lion)")
    files = extend("import lion\nExperiment.optimizer = @optimizer.lion\noptimizer.lion.beta_1 = 0.5")
    stored = [write("stored.gin", load(files=files).text(defaults=True))]
    optimizer = load(files=stored).root().optimizer(0.25)
    assert (type(optimizer), optimizer.beta_1, float(optimizer.learning_rate)) == (keras.optimizers.Lion, 0.5, 0.25)
    assert "Set the macro LEARNING_RATE" in refusal("optimizer.lion.learning_rate = 0.1", files=files)
    assert "Did you mean 'beta_2'?" in refusal("optimizer.lion.beta2 = 0.1", files=files)


def test_inherited_annotations_are_checked():
    write(
        "parent.py",
        """
        from __future__ import annotations
        from expkit.parameters import PositiveInt
        class Parent:
            def __init__(self, size: PositiveInt = 1): pass
        """,
    )
    write("child.py", "import expkit, parent\n@expkit.register('task', 'child')\nclass Child(parent.Parent): pass")
    assert "at least 1" in refusal("import child", "Experiment.task = @task.child", "task.child.size = 0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["models"], "Did you mean 'model'"),
        (["model", "resnet"], "has that name"),
        (["model", "my-net"], "letters, digits"),
        ([print], "needs a kind"),
    ],
)
def test_a_wrong_registration_is_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        expkit.register(*arguments)(lambda: None)
