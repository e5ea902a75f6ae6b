"""Reading and editing libcst's nodes, with their layout and comments intact."""

import ast
from collections.abc import Sequence
from typing import Any, cast

import libcst as cst

UNKNOWN = object()
TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.BaseNumber, cst.BaseString, cst.List)
# Stands in for a statement until `tidied` takes it out.
REMOVED = cst.Expr(cst.Name("__removed__"))


def code(node: cst.CSTNode) -> str:
    """Return a node's source."""
    return cst.Module([]).code_for_node(node)


def plain(node: cst.BaseExpression) -> ast.expr:
    """Return the standard library's node for an expression, which is easier to ask about."""
    return ast.parse(f"({code(node)}\n)", mode="eval").body


def plain_code(node: cst.BaseExpression | None) -> str:
    """Return an expression's source in one standard layout."""
    return "" if node is None else ast.unparse(plain(node))


def value_of(node: cst.BaseExpression | None) -> Any:
    """Return the value of a literal, or UNKNOWN."""
    try:
        return UNKNOWN if node is None else ast.literal_eval(plain(node))
    except (ValueError, TypeError, SyntaxError):
        return UNKNOWN


def dotted(node: cst.CSTNode) -> str:
    """Return "a.b.c" for such an expression, and "" for any other."""
    if isinstance(node, cst.Attribute):
        return f"{parent}.{node.attr.value}" if (parent := dotted(node.value)) else ""
    return node.value if isinstance(node, cst.Name) else ""


def innermost(parents: Sequence[cst.CSTNode], kind: type | tuple[type, ...]) -> Any:
    """Return the last of the nodes around one that is of this kind, or None."""
    return next((node for node in reversed(parents) if isinstance(node, kind)), None)


def atom(node: cst.BaseExpression) -> cst.BaseExpression:
    """Return an expression in a form that can stand next to any operator."""
    is_closed = isinstance(node, _ATOMS) or node.lpar
    return node if is_closed else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def build(template: str, *parts: cst.BaseExpression) -> cst.BaseExpression:
    """Parse an expression in which `_0`, `_1` and so on stand for `parts`."""
    fields = {f"_{index}": part for index, part in enumerate(parts)}

    class Fill(cst.CSTTransformer):
        def leave_Name(self, original_node: cst.Name, updated_node: cst.Name) -> cst.BaseExpression:
            return fields.get(updated_node.value, updated_node)

    return cast(cst.BaseExpression, cst.parse_expression(template).visit(Fill()))


def retyped(node: cst.SimpleString, text: str) -> cst.SimpleString:
    """Return a string with the same quotes and other contents, given as source."""
    return node.with_changes(value=f"{node.prefix}{node.quote}{text}{node.quote}")


class Call:
    """A call whose arguments can be changed. A `position` says where one stands when it has no keyword."""

    def __init__(self, node: cst.Call) -> None:
        self._node, self.function, self.args = node, node.func, list(node.args)
        # The space before the first argument, and after each one and its comma.
        self._gaps: list[Any] = [node.whitespace_before_args, *map(_gap_after, node.args)]
        self._ends_in_comma = bool(node.args) and isinstance(node.args[-1].comma, cst.Comma)

    @property
    def keywords(self) -> list[str]:
        return [arg.keyword.value for arg in self.args if arg.keyword]

    @property
    def positional(self) -> list[cst.BaseExpression]:
        return [arg.value for arg in self.args if not (arg.keyword or arg.star)]

    @property
    def is_open(self) -> bool:
        """Whether `*` or `**` may bring more arguments."""
        return any(arg.star for arg in self.args)

    def _index(self, keyword: str, position: int | None) -> int | None:
        for index, arg in enumerate(self.args):
            if arg.keyword and arg.keyword.value == keyword:
                return index
            if index == position and not any(one.star or one.keyword for one in self.args[: index + 1]):
                return index
        return None

    def get(self, keyword: str, position: int | None = None) -> cst.BaseExpression | None:
        """Return an argument, if it is given."""
        index = self._index(keyword, position)
        return None if index is None else self.args[index].value

    def set(self, keyword: str, value: cst.BaseExpression, position: int | None = None) -> None:
        """Replace an argument, or add it at the end."""
        index = self._index(keyword, position)
        if index is not None:
            self.args[index] = self.args[index].with_changes(value=value)
            return
        self._gaps.insert(-1, cst.SimpleWhitespace(" " if self.args else ""))
        self.args.append(cst.Arg(value, cst.Name(keyword), TIGHT))

    def rename(self, keyword: str, new: str, position: int | None = None) -> None:
        """Give an argument another keyword, or its first."""
        if (index := self._index(keyword, position)) is not None:
            equal = self.args[index].equal if self.args[index].keyword else TIGHT
            self.args[index] = self.args[index].with_changes(keyword=cst.Name(new), equal=equal)

    def name_positional(self, names: Sequence[str], start: int) -> None:
        """Give keywords to the positional arguments from `start` on, if there are enough `names`."""
        if len(self.positional) <= start + len(names):
            for position in reversed(range(start, len(self.positional))):
                self.rename("", names[position - start], position)

    def pop(self, keyword: str, position: int | None = None) -> cst.BaseExpression | None:
        """Remove an argument and return it, if it is given."""
        if (index := self._index(keyword, position)) is None:
            return None
        before, after = self._gaps[index : index + 2]
        is_last = index == len(self.args) - 1
        self._gaps[index : index + 2] = [_joined(before, after, is_last)]
        return self.args.pop(index).value

    def node(self) -> cst.Call:
        """Return the call as it now stands."""
        if self.args == list(self._node.args):
            return self._node.with_changes(func=self.function)
        args: list[cst.Arg] = []
        for arg, gap in zip(self.args, self._gaps[1:], strict=True):
            if len(args) < len(self.args) - 1 or self._ends_in_comma:
                comma = arg.comma if isinstance(arg.comma, cst.Comma) else cst.Comma()
                comma = cst.Comma() if "#" in code(comma.whitespace_before) else comma  # It is in `gap`.
                comma, gap = comma.with_changes(whitespace_after=gap), cst.SimpleWhitespace("")
                args.append(arg.with_changes(comma=comma, whitespace_after_arg=gap))
            else:
                args.append(arg.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=gap))
        return self._node.with_changes(func=self.function, args=args, whitespace_before_args=self._gaps[0])


def _gap_after(arg: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    if not isinstance(arg.comma, cst.Comma):
        return arg.whitespace_after_arg
    after = arg.whitespace_after_arg if code(arg.whitespace_after_arg) else arg.comma.whitespace_after
    before = arg.comma.whitespace_before
    return _joined(before, after, True) if "#" in code(before) else after


def _joined(before: Any, after: Any, is_last: bool) -> Any:
    """The one gap that is left of the two around an argument, with the comments of both."""
    if "#" in code(before):
        if not isinstance(after, cst.ParenthesizedWhitespace):
            return before
        comment = after.first_line.comment
        moved = [cst.EmptyLine(before.indent, before.last_line, comment)] if comment else []
        return after.with_changes(
            first_line=before.first_line, empty_lines=[*before.empty_lines, *moved, *after.empty_lines]
        )
    return after if is_last or isinstance(after, cst.ParenthesizedWhitespace) else before


def comments_in(node: cst.CSTNode) -> list[cst.EmptyLine]:
    """Return a line for each comment in a node."""
    if isinstance(node, cst.Comment):
        return [cst.EmptyLine(comment=node)]
    return [line for child in node.children for line in comments_in(child)]


def tidied(block: Any) -> Any:
    """Take the removed statements out of a module or block. Their comments stay, and `pass` if need be."""
    if isinstance(block, cst.SimpleStatementSuite):
        return block.with_changes(body=_kept(block))
    body, carried = [], []
    for line in block.body:
        if isinstance(line, cst.SimpleStatementLine) and len(kept := _kept(line)) < len(line.body):
            if not kept:
                carried += [*line.leading_lines, *comments_in(line.trailing_whitespace)]
                continue
            line = line.with_changes(body=kept)
        body.append(line.with_changes(leading_lines=[*carried, *line.leading_lines]) if carried else line)
        carried = []
    if not body and isinstance(block, cst.IndentedBlock):
        return block.with_changes(body=[cst.SimpleStatementLine([cst.Pass()], carried)])
    return block.with_changes(body=body, footer=[*carried, *block.footer])


def _kept(line: cst.SimpleStatementLine | cst.SimpleStatementSuite) -> list[cst.BaseSmallStatement]:
    kept = [small for small in line.body if not small.deep_equals(REMOVED)]
    if kept and len(kept) < len(line.body):
        kept[-1] = kept[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
    return kept
