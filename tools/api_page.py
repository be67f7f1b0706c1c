"""docs/api.md, from the docstrings of the names that expkit offers."""

import ast
import inspect
import pkgutil
import re
import textwrap

INTRODUCTION = """# Python API

These are the names that your own code can rely on. [Your own task](own-task.md) shows them in use, and
[Components](components.md) lists what a gin file can select. `make reference` writes this page from the docstrings."""

SECTIONS = {
    "Running": "run results predictions load Trained rebuild ExpkitError UsageError RunError Preempted errors.suggest",
    "Tasks": "register Task Step Update Prediction remembered Budget",
    "Optional hooks": """task.ServingDefaults protocols.TakesStatistics protocols.HasRateMultipliers
        protocols.HasFrozenPart protocols.EvaluatesWhole protocols.EvaluatesServed protocols.Summarizes
        protocols.HasHeads protocols.Previews protocols.Adapts protocols.ExtendsExport protocols.ChoosesBatching
        data.pipeline.Batching data.padding.Padding""",
    "Random numbers": "Random randomness.fold randomness.digest",
    "Metrics": """Metric Mean Head
        evaluation.metrics.Errors evaluation.scores.Score evaluation.scores.Scored losses.Loss
        losses.Terms losses.batch_mean losses.sparse_cross_entropy""",
    "Data": """DataInfo Source data.ArraySource data.IndexedSource data.RecordSource data.Shard data.CachedSource
        data.require data.reading data.faults.read_in_python data.has_one_shape data.images.decode data.from_tf_data
        data.table models.table_inputs""",
    "Images": """vision.ImageTask augment.views.Views augment.views.SimclrViews augment.supervised.CropAndFlip
        augment.geometry.Boxes augment.geometry.evaluation_crop augment.planes.from_pixels augment.planes.to_images
        augment.planes.to_unit augment.planes.to_pixels augment.planes.choose evaluation.windows.starts
        evaluation.windows.blended vision.classifier.accuracy vision.classifier.evaluation_labels
        vision.classifier.cross_entropy vision.classifier.accuracies vision.classifier.predictions
        vision.pretrained.Pretrained vision.pretrained.Weights experiments.simclr.nt_xent""",
    "Actions": "Action actions.Control",
    "Parameters": "parameters parameters.Range parameters.OverriddenBy",
}
# Documented elsewhere, setting by setting.
ELSEWHERE = {"Experiment"}


def page():
    parts = [INTRODUCTION, "\n".join(_index_line(title, names.split()) for title, names in SECTIONS.items())]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name in names.split() for part in _entry(f"expkit.{name}"))]
    return "\n\n".join(parts) + "\n"


def _index_line(title, names):
    links = (f"[{name.rpartition('.')[2]}](#expkit{name.replace('.', '').lower()})" for name in names)
    return f"- {title}: {', '.join(links)}"


def _entry(name):
    target = pkgutil.resolve_name(name)
    node = ast.parse(textwrap.dedent(inspect.getsource(target)))
    yield f"### `{name}`"
    if inspect.ismodule(target):
        yield _prose(name, inspect.getdoc(target))
        aliases = (item for item in node.body if isinstance(item, ast.Assign) and len(item.targets[0].id) > 1)
        yield _code(*map(ast.unparse, aliases))
    elif inspect.isclass(target):
        yield from _class(name, target, node.body[0])
    else:
        yield from (_code(_signature(node.body[0])), _prose(name, inspect.getdoc(target)))


def _class(name, target, node):
    bases = [base.__name__ for base in target.__bases__ if base.__module__.startswith("expkit")]
    lines = [f"class {node.name}({', '.join(bases)})" if bases else f"class {node.name}"]
    methods = [item for item in node.body if isinstance(item, ast.FunctionDef)]
    fields = [ast.unparse(item) for item in node.body if isinstance(item, ast.Assign | ast.AnnAssign)]
    lines += [f"    {field}" for field in fields if not field.startswith("_")]
    constructors = [method for method in methods if method.name == "__init__"]
    lines += [textwrap.indent(_signature(method), "    ") for method in constructors]
    yield from (_code(*lines), _prose(name, ast.get_docstring(node)))
    yield from filter(None, map(ast.get_docstring, constructors))
    for method in methods:
        is_public = method.name == "__call__" or not method.name.startswith("_")
        is_inherited = any(hasattr(base, method.name) for base in target.__bases__) and method.name != "__call__"
        if is_public and (ast.get_docstring(method) or not is_inherited):
            decorators = " ".join(map(ast.unparse, method.decorator_list))
            note = " (required)" if "abstractmethod" in decorators else ""
            yield f"#### `{node.name}.{method.name}`{note}"
            yield _code(
                f"{method.name}: {ast.unparse(method.returns)}" if "property" in decorators else _signature(method)
            )
            yield _prose(f"{name}.{method.name}", ast.get_docstring(method))


def _signature(function):
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    line = f"{function.name}({arguments}) -> {ast.unparse(function.returns)}"
    # Lines break only between parameters.
    pieces = re.sub(r"(?<=,) (?=\*|\w+:)", "\0", line).replace(" ", "\xa0").replace("\0", " ")
    return textwrap.fill(pieces, 110, subsequent_indent="    ", break_on_hyphens=False).replace("\xa0", " ")


def _code(*lines):
    return "\n".join(["```text", *lines, "```"])


def _prose(name, docstring):
    """Turns the Args, Attributes, Returns and Raises sections of a docstring into lists."""
    if not docstring:
        raise ValueError(f"{name} is in the API and has no docstring.")
    text = re.sub(r"^(Args|Attributes|Returns|Raises):\n", lambda found: f"*{found[1]}*\n\n", docstring, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ {8}(?=\S)", "  ", re.sub(r"^    (?=\S)", "", text, flags=re.M), flags=re.M)
