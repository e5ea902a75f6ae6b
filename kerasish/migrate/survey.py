"""What has to be known about a whole program before any line of it is rewritten."""

import ast
import collections
import functools
import re

from kerasish.migrate import names, table
from kerasish.migrate.bindings import Bindings, names_bound, names_read, strings_in

_METRIC_KEY = re.compile(
    rf"(\w+_)??({'|'.join([*table.METRIC_SPELLINGS, *table.METRIC_SPELLINGS.values()])})"
)
_MODEL_MAKERS = r"(models\.|saving\.)?(Model|Sequential|load_model|model_from_json|clone_model)"


def metric_in(key: str) -> str | None:
    """Return the metric that a key such as "val_acc" or "out_mae" ends in, if it had two spellings."""
    match = _METRIC_KEY.fullmatch(key)
    return match[2] if match and not re.search("(binary|categorical|root)_", match[0]) else None


class Survey(Bindings):
    """A program's habits: its era, its models, its files and its logs."""

    @functools.cached_property
    def used(self) -> set[str]:
        """Today's path of everything that the program calls."""
        return set(map(self.callee, self.all(ast.Call)))

    @functools.cached_property
    def era(self) -> str:
        """Whose defaults the program seems to expect: one of `table.ERAS`."""
        keywords = {node.arg for node in self.all(ast.keyword)}
        has_new_modules = any(names.is_under(path, "ops", "random", "saving", "config") for path in self.used)
        has_new_files = any(text.endswith((".keras", ".weights.h5")) for text in self.strings)
        if (has_new_modules or has_new_files) and "lr" not in keywords:
            return "3"
        through_tensorflow = [*self.paths.values(), *self.stars, *map(self.old_path, self.all(ast.Attribute))]
        optimizer_keywords = {word.arg for call in self.calls_under("optimizers") for word in call.keywords}
        is_later = any(re.fullmatch(table.LATER, path) for path in self.used)
        is_tf = any(re.match(r"tensorflow\..*keras|tf_keras", path or "") for path in through_tensorflow)
        return "tf" if is_tf or is_later or "learning_rate" in optimizer_keywords else "2"

    @functools.cached_property
    def models(self) -> set[str]:
        """The source of each expression that holds a Keras model, and never anything else that is made here."""

        def makes_model(node: ast.AST) -> bool:
            return bool(re.fullmatch(_MODEL_MAKERS, self.callee(node)))

        makers = {name for name, node in self.functions.items() if any(map(makes_model, ast.walk(node)))}
        made = {
            target: {
                makes_model(v) or ast.unparse(v.func) in makers for v in values if isinstance(v, ast.Call)
            }
            for target, values in self.values.items()
        }
        calls = self.method_calls("compile", "load_weights", "train_on_batch", "fit_generator")
        used_as_one = {ast.unparse(receiver) for receiver, _ in calls} - self.imported
        mixed = {target for target, kinds in made.items() if len(kinds) > 1}
        return (used_as_one | {target for target, kinds in made.items() if kinds == {True}}) - mixed

    @functools.cached_property
    def outputs(self) -> set[str]:
        """The variables that only ever hold what a call of a model returned."""
        held = self.holding(lambda v: isinstance(v, ast.Call) and ast.unparse(v.func) in self.models)
        return {name for name in held if self.bound[name] == len(self.values[name])}

    def endings(self, node: ast.expr, depth: int = 0) -> set[str]:
        """Return the texts that a file name may end in. "" stands for one that only a run would tell."""
        match node:
            case ast.Constant(str(text)):
                return {text}
            case ast.BinOp(part, ast.Mod()) | ast.Call(ast.Attribute(part, "format")):
                return self.endings(part, depth)
            case ast.BinOp(right=part) | ast.JoinedStr([*_, part]):
                return self.endings(part, depth)
            case ast.Call(function, [*_, part]) if re.search(r"(join|Path|str)$", ast.unparse(function)):
                return self.endings(part, depth)
        values = self.values.get(ast.unparse(node), []) if depth < 5 else []
        return {text for value in values for text in self.endings(value, depth + 1)} or {""}

    @functools.cached_property
    def model_files(self) -> set[str]:
        """The source of each name under which a model is saved or loaded."""
        verbs = r"\b(save|(save|load)_(weights|model)|ModelCheckpoint)$"
        calls = [call for call in self.all(ast.Call) if re.search(verbs, ast.unparse(call.func))]
        paths = [*(arg for call in calls for arg in call.args[:1]), *self.keyword_values("filepath")]
        return {
            ast.unparse(path)
            for path in paths
            if isinstance(path, ast.expr)
            and not any(text.endswith((".npy", ".png")) for text in self.endings(path))
        }

    def is_number(self, node: ast.expr, depth: int = 0) -> bool:
        """Whether an expression is surely one number."""
        match node:
            case ast.Constant(int()) | ast.Call(ast.Name("len")):
                return True
            case ast.Subscript(ast.Attribute(attr="shape"), index):
                return not isinstance(index, ast.Slice)
            case ast.BinOp(left, _, right):
                return self.is_number(left, depth) and self.is_number(right, depth)
        name = ast.unparse(node)
        values = self.values.get(name, []) if depth < 5 else []
        return 0 < len(values) == self.bound[name] and all(self.is_number(one, depth + 1) for one in values)

    def may_be_tuple(self, node: ast.expr) -> bool:
        """Whether an expression, or anything that is assigned to it, is written as a tuple or a list."""
        values = [node, *self.values.get(ast.unparse(node), [])]
        return any(isinstance(value, (ast.Tuple, ast.List)) for value in values)

    def is_log(self, node: ast.expr) -> bool:
        """Whether an expression holds a History's values, or a callback's logs."""
        sources = [node, *self.values.get(ast.unparse(node), [])]
        return any(re.search(r"\w\.history\b|[\])]\.history\b|^logs$", ast.unparse(one)) for one in sources)

    @functools.cached_property
    def metrics_given(self) -> set[str]:
        """The strings that name metrics for `compile`."""
        listed = [v for name, values in self.values.items() if "metric" in name.lower() for v in values]
        given = strings_in(self.keyword_values("metrics", "weighted_metrics"))
        return given | strings_in(node for value in listed for node in ast.walk(value))

    @functools.cached_property
    def metrics_read(self) -> set[str]:
        """The spellings under which the program looks for metrics in a history or in logs."""
        keys = list(self.keyword_values("monitor"))
        keys += [node.slice for node in self.all(ast.Subscript) if self.is_log(node.value)]
        keys += [arg for log, call in self.method_calls("get") if self.is_log(log) for arg in call.args[:1]]
        sure = strings_in(keys)
        sure |= {field for text in self.strings if "{epoch" in text for field in re.findall(r"{(\w+)", text)}
        own = strings_in(key for node in self.all(ast.Dict) for key in node.keys)
        likely = {text for text in (self.strings | self.attributes) - own if text.startswith("val_")}
        if not all(isinstance(key, ast.Constant) for key in keys):  # As in `plot(history, "acc")`.
            given = set(self.keyword_values("metrics", "weighted_metrics"))
            loose = strings_in(node for node in self.all(ast.Constant) if node not in given)
            likely |= set() if loose & self.metrics_given else {"acc", "accuracy"} & loose
        return set(filter(None, map(metric_in, sure))) or set(filter(None, map(metric_in, likely)))

    @functools.cached_property
    def sessions(self) -> set[str] | None:
        """The variables that hold a TensorFlow session or its settings, or None if it runs anything."""
        held = self.holding(lambda value: self.callee(value) in table.SESSIONS)
        simple = [statement for statement in self.all(ast.stmt) if not hasattr(statement, "body")]
        outside = [statement for statement in simple if not self.is_set_up(statement, held)]
        return None if any(held & names_read(statement) for statement in outside) else held

    def is_set_up(self, statement: ast.stmt, sessions: set[str] | None) -> bool:
        """Whether a statement only sets TensorFlow or Keras up, or checks its version."""
        match statement:
            case ast.Assert(test):
                paths = map(self.old_path, ast.walk(test))
                return any(
                    re.match(r"(tensorflow|keras)\b.*(__version__|VERSION)", path or "") for path in paths
                )
            case ast.Expr(ast.Call(ast.Attribute(ast.Call() as inner))):
                return self.callee(inner) in table.SET_UP
            case ast.Expr(call):
                return self.callee(call) in table.SET_UP
            case ast.Assign([ast.Attribute(attr="input_spec")], value):
                return "InputSpec" in ast.unparse(value)
            case ast.Assign([target]):
                return ast.unparse(target).partition(".")[0] in (sessions or ())
        return False

    @functools.cached_property
    def overrides(self) -> set[str]:
        """The names of the methods of classes that derive from one of Keras's."""
        classes = [node for node in self.all(ast.ClassDef) if any(map(self.old_path, node.bases))]
        return {one.name for node in classes for one in node.body if isinstance(one, ast.FunctionDef)}

    @functools.cached_property
    def initializers(self) -> set[str]:
        """The names that are passed as a layer's initializer."""
        given = [n for n in self.all(ast.keyword) if re.fullmatch(table.INITIALIZER_KEYWORDS, n.arg or "")]
        return {keyword.value.id for keyword in given if isinstance(keyword.value, ast.Name)}

    @functools.cached_property
    def layers(self) -> set[str]:
        """The variables that hold a layer."""
        loops = [node for node in self._nodes if isinstance(node, (ast.For, ast.comprehension))]
        targets = [loop.target for loop in loops if ".layers" in ast.unparse(loop.iter)]
        return self.holding(self.makes_layer).union(*map(names_bound, targets))

    def makes_layer(self, node: ast.expr) -> bool:
        """Whether an expression makes a layer, or takes one from a model."""
        is_taken = re.search(r"(\.layers\[[^]]*\]|\.get_layer\(.*\))$", ast.unparse(node))
        return bool(is_taken or re.match(r"layers\.(?!Input$)[A-Z]", self.callee(node)))

    @functools.cached_property
    def tensor_functions(self) -> dict[str, set[str]]:
        """The functions that compute with tensors, each with the symbolic outputs that it reads from outside."""
        passed = [*self.keyword_values("loss", "metrics")]
        passed += [n for _, call in self.method_calls("compile") for arg in call.args for n in ast.walk(arg)]
        passed += [arg for call in self.calls_under("layers.Lambda") for arg in call.args]
        wanted = {"call", *(node.id for node in passed if isinstance(node, ast.Name))}
        methods = {
            member
            for node in self.all(ast.ClassDef)
            if any(names.new_path(self.old_path(base)) in ("Layer", "layers.Layer") for base in node.bases)
            for member in node.body
        }
        layer_makers = set(self.calls_under("layers"))
        symbolic = self.holding(lambda value: isinstance(value, ast.Call) and value.func in layer_makers)
        found: dict[str, set[str]] = collections.defaultdict(set)
        for function in self.all(ast.FunctionDef):
            if function.name in wanted or "y_pred" in names_bound(function.args) or function in methods:
                is_pure = layer_makers.isdisjoint(ast.walk(function))
                outer = names_read(function) - set(names_bound(function))
                outer |= {ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.Attribute)}
                found[function.name] |= symbolic & outer if is_pure else set()
        return dict(found)
