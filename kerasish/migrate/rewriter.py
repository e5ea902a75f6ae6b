"""The pass over a program's statements and expressions. Imports come afterwards, when their use is known."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import libcst as cst
from libcst.metadata import CodeRange

from kerasish.migrate import constructors, file_names, magics, methods, names, strings, syntax, table
from kerasish.migrate.bindings import imports_in, names_bound
from kerasish.migrate.context import Context
from kerasish.migrate.syntax import Call, dotted


class Rewriter(cst.CSTTransformer):
    """Rewrites one script or cell. What already comes from kerasish is only checked."""

    def __init__(self, context: Context, cell: int, positions: Mapping[cst.CSTNode, CodeRange]) -> None:
        self.context, self.survey, self.cell, self.positions = context, context.survey, cell, positions
        self.parents: list[cst.CSTNode] = []
        self.locals: list[set[str]] = []
        # The Input that a layer's `batch_input_shape` asks for, until the statement or list around it ends.
        self.batch_shape: cst.BaseExpression | None = None

    def on_visit(self, node: cst.CSTNode) -> bool:
        self.parents.append(node)
        if isinstance(node, (cst.FunctionDef, cst.Lambda)):
            source = syntax.code(node)
            tree = ast.parse(f"({source})" if isinstance(node, cst.Lambda) else source)
            shared = {name for one in ast.walk(tree) if isinstance(one, ast.Global) for name in one.names}
            self.locals.append(set(names_bound(tree)) - shared - {name for name, _ in imports_in(tree)})
        if isinstance(node, (cst.Import, cst.ImportFrom)):
            self._note_import(node)
            return False
        if isinstance(node, cst.BaseSmallStatement) and self._is_set_up(node):
            return False
        return not (isinstance(node, cst.Attribute) and self._path(node))

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        self.parents.pop()
        if original_node in self.positions:
            self.context.place = self.cell, self.positions[original_node].start.line
        if isinstance(original_node, (cst.FunctionDef, cst.Lambda)):
            self.locals.pop()
        if isinstance(original_node, cst.BaseSmallStatement) and self._is_set_up(original_node):
            return syntax.REMOVED
        if not (self.survey.uses_keras or isinstance(original_node, (cst.Attribute, cst.Call))):
            return updated_node  # Only these two have rules for a file that does not use Keras itself.
        result = super().on_leave(original_node, updated_node)
        if isinstance(original_node, (cst.Call, cst.Name)) and self._is_output_for_numpy(original_node):
            result = self.context.build("{keras}.ops.convert_to_numpy({0})", updated_node)
        if isinstance(result, cst.BaseExpression) and original_node.lpar and not result.lpar:
            return result.with_changes(lpar=original_node.lpar, rpar=original_node.rpar)
        return result

    def _is_output_for_numpy(self, node: cst.Call | cst.Name) -> bool:
        """Whether a model's output, which carries a gradient here, is handed to NumPy or matplotlib."""
        if isinstance(node, cst.Call):
            is_output = dotted(node.func) in self.survey.models
        else:
            is_output = node.value in self.survey.outputs
        parent = self.parents[-1]
        is_value = any(getattr(parent, field, None) is node for field in ("value", "elt"))
        if not (is_output and is_value and self.survey.uses_keras) or isinstance(parent, cst.Attribute):
            return False
        call = self._enclosing(cst.Call)
        return bool(call) and dotted(call.func).startswith(("np.", "numpy.", "plt."))

    def _note_import(self, node: cst.Import | cst.ImportFrom) -> None:
        self.context.place = self.cell, self.positions[node].start.line
        for name, path in imports_in(ast.parse(syntax.code(node))):
            if (package := path.partition(".")[0]) in names.OLD_ROOTS:
                self.context.imported_at.setdefault(path, self.context.place)
            elif package == "kerasish" and name != "*" and names.is_missing(new := names.new_path(path)):
                self.context.leave(f"kerasish has no `{new}`{names.advice(new)}.")
            elif package in table.DEPENDENTS:
                self.context.leave(f"`{package}` works with real Keras or TensorFlow, not with kerasish.")
            is_global = isinstance(self.parents[-3], cst.Module) and name not in self.survey.bound
            if is_global and (names.today(path) == "" or name == path):
                self.context.modules.setdefault("kerasish" if names.today(path) == "" else path, name)

    def _is_set_up(self, node: cst.BaseSmallStatement) -> bool:
        if not (self.survey.uses_keras and isinstance(node, (cst.Expr, cst.Assign, cst.Assert))):
            return False
        return self.survey.is_set_up(ast.parse(syntax.code(node)).body[0], self.survey.sessions)

    def _path(self, node: cst.CSTNode) -> str | None:
        """The old path that a dotted name stands for here."""
        name = dotted(node)
        is_local = any(name.partition(".")[0] in scope for scope in self.locals)
        return None if is_local else self.survey.resolve(name)

    def _new_path(self, node: cst.CSTNode) -> str:
        return names.new_path(self._path(node))

    def _enclosing(self, kind: type | tuple[type, ...]) -> Any:
        return syntax.innermost(self.parents, kind)

    @property
    def _function(self) -> str:
        """The name of the function that the present node is in, or ""."""
        function = self._enclosing(cst.FunctionDef)
        return function.name.value if function else ""

    def _is_callee(self, node: cst.CSTNode) -> bool:
        return isinstance(self.parents[-1], cst.Call) and self.parents[-1].func is node

    # Names ----------------------------------------------------------------------------------------------------

    def leave_Attribute(
        self, original_node: cst.Attribute, updated_node: cst.Attribute
    ) -> cst.BaseExpression:
        if path := self._path(original_node):
            return self._respelled(original_node, path)
        if not self.survey.uses_keras:
            return updated_node
        if self._is_watched(dotted(original_node)):
            return syntax.build("_0.latest", updated_node)
        return methods.attribute(self.context, updated_node)

    def _is_watched(self, name: str) -> bool:
        return name in self.survey.tensor_functions.get(self._function, ())

    def _respelled(self, node: cst.Attribute, path: str) -> cst.BaseExpression:
        context, root = self.context, dotted(node).partition(".")[0]
        new, base = names.new_path(path), names.new_path(self.survey.paths[root])
        is_sure = root not in self.survey.doubtful
        is_replaced = self._is_callee(node) and (new in table.CALLS or path.endswith((".merge", ".Merge")))
        if is_replaced and self.survey.uses_keras:
            return node
        if self.survey.uses_keras and not names.is_under(path, "kerasish"):
            for value, template in table.VALUES.items():
                if names.is_under(new, value):
                    return context.build(template + new.removeprefix(value))
            if new == "activations.hard_sigmoid" and context.era != "3":
                context.mention(table.HARD_SIGMOID)
            if new in table.HELPERS:
                return cst.Name(context.helper(table.HELPERS[new]))
        if names.is_under(new, "tensorflow"):
            context.leave(f"`{dotted(node)}` is TensorFlow's own{names.advice(new)}.")
            return node
        if names.is_missing(new):
            if not is_sure:
                return node
            context.leave(f"kerasish has no `{new}`{names.advice(new)}.")
        if not names.is_under(base, "tensorflow") and (not base or names.is_under(new, base)):
            spelling = ".".join(filter(None, [root, new.removeprefix(base).lstrip(".")]))
            return node if spelling == dotted(node) else syntax.build(spelling)
        return context.build(f"{{keras}}.{new}".rstrip(".")) if is_sure or callable(names.find(new)) else node

    def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
        name, parent = original_node.value, self.parents[-1]
        is_label = any(getattr(parent, field, None) is original_node for field in ("attr", "keyword", "name"))
        if is_label:
            return updated_node
        if name in self.survey.lost_with_stars and self._is_callee(original_node):
            self.context.leave(f"kerasish has no `{name}`.")
        if self._is_watched(name):
            return updated_node if name in self.locals[-1] else syntax.build(f"{name}.latest")
        template = table.VALUES.get(self._new_path(original_node))
        is_import = name not in self.survey.doubtful and name not in self.survey.bound
        return self.context.build(template) if template and is_import else updated_node

    def leave_SimpleString(self, original_node: cst.SimpleString, updated_node: cst.SimpleString) -> Any:
        new = strings.translate(self.context, original_node.raw_value, self.parents)
        return updated_node if new == original_node.raw_value else syntax.retyped(updated_node, new)

    # Calls ----------------------------------------------------------------------------------------------------

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        context, call, old = self.context, Call(updated_node), self._path(original_node.func)
        if old:
            new = names.new_path(old)
            is_old = self.survey.uses_keras and not names.is_under(old, "kerasish")
            result = self._keras_call(call, old, new) if is_old else updated_node
            if isinstance(result, cst.Call) and result.func is updated_node.func:
                constructors.check_keywords(context, Call(result), new)
            return result
        function = updated_node.func
        if isinstance(function, cst.Attribute) and function.attr.value in methods.UNMISTAKABLE:
            return methods.translate(context, call, function)
        if isinstance(function, cst.Attribute) and function.attr.value.endswith("magic"):
            self._note_exported_magic(updated_node)
        if not self.survey.uses_keras:
            return updated_node
        name = dotted(function).rpartition(".")[2]
        if name == "partial" and call.positional and (old := self._path(original_node.args[0].value)):
            constructors.translate_keywords(context, call, names.new_path(old))
        elif name in ("exists", "isfile"):
            file_names.testing(context, call)
        elif name == "dict" and self.survey.used & table.HELPERS.keys():
            call.rename("nb_epoch", "epochs")
        elif name in ("SVG", "Image") and (picture := self._picture(original_node)):
            return picture
        elif isinstance(function, cst.Attribute):
            owner = self._enclosing(cst.ClassDef)
            if syntax.code(function).endswith(").__init__") and owner and owner.bases:
                constructors.translate_keywords(context, call, self._new_path(owner.bases[0].value))
            return methods.translate(context, call, function)
        return call.node()

    def _note_exported_magic(self, node: cst.Call) -> None:
        """nbconvert writes `%time f()` as `get_ipython().run_line_magic("time", "f()")`."""
        pattern = rf"get_ipython\(\)\.\w+\(\s*u?['\"]({magics.TAKES_PYTHON})\b"
        if found := re.match(pattern, syntax.code(node)):
            self.context.leave(f"The code behind `%{found[1]}` is in a string, and was not rewritten.")

    def _keras_call(self, call: Call, old: str, new: str) -> cst.BaseExpression:
        may_repeat = self._enclosing((cst.FunctionDef, cst.For))
        if may_repeat and table.VALUES.get(new, "").endswith("set_random_seed"):
            self.context.mention(
                "This now seeds NumPy's and Python's generators too, each time that it runs."
            )
        if names.is_under(new, "layers") and not new.startswith("layers.Input"):
            self.batch_shape = constructors.pop_batch_shape(self.context, call) or self.batch_shape
        return constructors.translate(self.context, call, old, new)

    def _picture(self, node: cst.Call) -> cst.BaseExpression | None:
        """`SVG(model_to_dot(model).create(...))` showed in a notebook what `plot_model` does."""
        match node.args:
            case [cst.Arg(value=cst.Call(func=cst.Attribute(value=cst.Call() as drawing)))]:
                if (self._path(drawing.func) or "").endswith("model_to_dot"):
                    call = Call(drawing)
                    call.name_positional(("show_shapes", "show_layer_names"), 1)
                    call.function = self.context.build("{keras}.utils.plot_model")
                    self.context.notes -= {note for note in self.context.notes if "model_to_dot" in note.text}
                    return call.node()
        return None

    def _take_input(self) -> cst.BaseExpression | None:
        shape, self.batch_shape = self.batch_shape, None
        return shape and self.context.build("{keras}.Input(batch_shape={0})", shape)

    def leave_Element(self, original_node: cst.Element, updated_node: cst.Element) -> Any:
        holder = self.parents[-1]
        is_first = isinstance(holder, cst.List) and holder.elements[0] is original_node
        is_layer = isinstance(original_node.value, cst.Call) and self._path(original_node.value.func)
        if not (is_first and is_layer and (first := self._take_input())):
            if is_layer:
                self.batch_shape = None
            return updated_node
        comma = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
        return cst.FlattenSentinel([cst.Element(first, comma), updated_node])

    # Statements -----------------------------------------------------------------------------------------------

    def leave_SimpleStatementLine(self, original_node: Any, updated_node: Any) -> Any:
        if self.batch_shape is None:
            return updated_node
        match original_node.body[0]:
            case cst.Expr(value=cst.Call(func=cst.Attribute(value=model, attr=cst.Name("add")))):
                siblings = self._enclosing((cst.Module, cst.IndentedBlock)).body
                before = siblings[max(siblings.index(original_node) - 1, 0)]
                adding = syntax.build("_0.add(_1)", model, self._take_input() or model)
                line: Any = cst.SimpleStatementLine([cst.Expr(adding)])
                if "Sequential()" not in syntax.code(before):  # Keras heeded only the first layer's.
                    line = cst.If(syntax.build("not _0.layers", model), cst.IndentedBlock([line]))
                line = line.with_changes(leading_lines=updated_node.leading_lines)
                return cst.FlattenSentinel([line, updated_node.with_changes(leading_lines=[])])
            case cst.Assign(value=cst.Call(func=cst.Name() | cst.Attribute() as made)):
                if names.is_under(self._new_path(made), "layers"):
                    first = syntax.code(self._take_input() or made)
                    self.context.leave(f"Start this layer's model with `{first}`.")
        self.batch_shape = None
        return updated_node

    def leave_Expr(self, original_node: cst.Expr, updated_node: cst.Expr) -> cst.BaseSmallStatement:
        match updated_node.value:
            case cst.Call(func=cst.Attribute(value=model, attr=cst.Name("add_loss")), args=[loss]):
                if self._function in self.survey.tensor_functions:
                    return updated_node
                is_variable = dotted(model) in self.survey.values and not isinstance(loss.value, cst.Lambda)
                if is_variable and isinstance(model, cst.BaseAssignTargetExpression):
                    value = self.context.build("{with_loss}({0}, {1})", model, loss.value)
                    return cst.Assign([cst.AssignTarget(model)], value, updated_node.semicolon)
                if dotted(model) != "self" or self._function in ("__init__", "build"):
                    self.context.leave("`add_loss` works only on real tensors, inside a layer's `call`.")
        return updated_node

    def leave_Assign(self, original_node: cst.Assign, updated_node: cst.Assign) -> cst.Assign:
        target = dotted(original_node.targets[0].target)
        if any(target in read for read in self.survey.tensor_functions.values()):
            self.context.mention(
                f"A function reads `{target}` from outside: it now gets its layer's last output."
            )
            return updated_node.with_changes(value=self.context.build("{watched}({0})", updated_node.value))
        return updated_node

    def leave_AugAssign(self, original_node: cst.AugAssign, updated_node: cst.AugAssign) -> Any:
        """TensorFlow made a new tensor for `x -= y`, where torch would change the one that `x` names."""
        target, is_list = updated_node.target, isinstance(updated_node.value, (cst.List, cst.ListComp))
        if self._function not in self.survey.tensor_functions or not isinstance(target, cst.Name) or is_list:
            return updated_node
        operator = syntax.code(updated_node.operator).strip().removesuffix("=")
        value = syntax.build(f"_0 {operator} _1", target, syntax.atom(updated_node.value))
        return cst.Assign([cst.AssignTarget(target)], value, updated_node.semicolon)

    def leave_Lambda(self, original_node: cst.Lambda, updated_node: cst.Lambda) -> cst.Lambda:
        keyword = getattr(self.parents[-1], "keyword", None)
        if keyword and re.fullmatch(table.INITIALIZER_KEYWORDS, keyword.value):
            return updated_node.with_changes(params=constructors.with_dtype(updated_node.params))
        return updated_node

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> Any:
        name = original_node.name.value
        if name in self.survey.initializers:
            return updated_node.with_changes(params=constructors.with_dtype(updated_node.params))
        if name in self.survey.overrides:
            if name in table.GONE_METHODS:
                self.context.leave(f"Nothing calls `{name}`: {table.GONE_METHODS[name]}.")
            elif name in table.OVERRIDES and table.OVERRIDES[name] not in self.survey.overrides:
                return updated_node.with_changes(name=cst.Name(table.OVERRIDES[name]))
        return updated_node
