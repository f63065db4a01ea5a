"""Rewrites of a program's source that leave its behaviour as it is."""

import ast
import builtins

import lightning as L
import torch

SUGGESTIVE = ("step", "frozen", "grad", "eval", "seen", "epoch", "warmup", "sample", "max_grad_norm", "evaluate")
_MEANINGFUL = {
    *dir(builtins),
    *dir(L.LightningModule()),
    *dir(L.Callback),
    *dir(torch.Tensor),
    "build",
    "fixed",
    "self",
}
_BOOKKEEPING = """
class Books:
    def on_train_batch_end(self, *arguments):
        super(CLASS, self).on_train_batch_end(*arguments)
        self.steps_taken += 1
        if self.steps_taken % 7 == 0:
            self.log("progress", float(self.steps_taken))
        self.note_best(self.steps_taken % 5)

    def note_best(self, score):
        if score > self.best_score:
            self.best_score = score
    steps_taken = best_score = 0
"""
_IN_THE_STEP = """
self.samples_seen = getattr(self, "samples_seen", 0) + 1
if self.samples_seen % 5 == 0:
    latest = self.samples_seen
    self.log("seen", float(latest))
"""


def respelled(source, random, *, is_suggestive):
    """The program under other names, with bookkeeping added and with statements moved into methods of their own."""
    tree = ast.parse(source)
    _rename(tree, random, is_suggestive)
    modules = [c for c in tree.body if isinstance(c, ast.ClassDef) and "training_step" in map(_name_of, c.body)]
    for cls in modules:
        _extract_methods(cls, random)
        _add_bookkeeping(cls)
    return ast.unparse(ast.fix_missing_locations(tree))


def _name_of(node):
    return getattr(node, "name", None)


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and _name_of_variable(node.value) == "self"


def _name_of_variable(node):
    return getattr(node, "id", None)


def _rename(tree, random, is_suggestive):
    nodes = list(ast.walk(tree))
    quoted = {
        part for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str for part in n.value.split(".")
    }
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    members = {node.attr for node in nodes if _is_on_self(node) and isinstance(node.ctx, ast.Store)}
    members |= {m.name for c in nodes if isinstance(c, ast.ClassDef) for m in c.body if isinstance(m, ast.FunctionDef)}
    # A name that is also read on another object may be a library's.
    foreign = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not _is_on_self(node)}
    foreign |= {name.asname or name.name for node in nodes for name in getattr(node, "names", ()) if _name_of(name)}
    names = sorted((variables | members) - foreign - quoted - keywords - _MEANINGFUL)
    names = [name for name in names if not name.startswith("_")]
    random.shuffle(names)
    taken = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg")} | _MEANINGFUL
    words = [*(w for w in SUGGESTIVE if w not in taken), *(f"{w}_{n}" for n in range(9) for w in SUGGESTIVE)]
    new = dict(zip(names, words if is_suggestive else (f"thing{n}" for n in range(len(names))), strict=False))
    for node in nodes:
        for field in ("id", "attr", "name", "arg"):
            if isinstance(old := getattr(node, field, None), str) and old in new:
                setattr(node, field, new[old])


def _extract_methods(cls, random):
    """Move about half of the calls and assignments in a class's methods into small methods."""
    for method in [m for m in cls.body if isinstance(m, ast.FunctionDef) and not m.decorator_list]:
        local = {n.id for n in ast.walk(method) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        local |= {n.arg for n in ast.walk(method) if isinstance(n, ast.arg)}
        blocks = [node.body for node in ast.walk(method) if isinstance(node, ast.If | ast.With | ast.For)]
        for block in [method.body, *blocks]:
            for position, statement in enumerate(block):
                if _can_be_moved(statement) and random.random() < 0.5:
                    name = f"part_{len(cls.body)}"
                    used = sorted({_name_of_variable(node) for node in ast.walk(statement.value)} & local - {"self"})
                    is_plain = isinstance(statement, ast.Expr) or all(map(_is_on_self, statement.targets))
                    body = statement if is_plain else ast.Return(statement.value)
                    (helper,) = ast.parse(f"def {name}({', '.join(['self', *used])}): pass").body
                    call = ast.parse(f"self.{name}({', '.join(used)})").body[0]
                    helper.body, block[position] = (
                        [body],
                        call if is_plain else ast.Assign(statement.targets, call.value),
                    )
                    cls.body.append(helper)


def _can_be_moved(statement):
    has_scope = any(isinstance(node, ast.comprehension | ast.Lambda | ast.NamedExpr) for node in ast.walk(statement))
    is_tied = any(_name_of_variable(node) == "super" for node in ast.walk(statement))
    return isinstance(statement, ast.Expr | ast.Assign) and not (has_scope or is_tied)


def _add_bookkeeping(cls):
    if "on_train_batch_end" not in map(_name_of, cls.body):
        cls.body += ast.parse(_BOOKKEEPING.replace("CLASS", cls.name)).body[0].body
    step = next(method for method in cls.body if _name_of(method) == "training_step")
    step.body[:0] = ast.parse(_IN_THE_STEP).body
