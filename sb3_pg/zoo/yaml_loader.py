"""A YAML loader for hyperparameters that rejects ambiguous numbers. This module does not import the Zoo."""

import re
from typing import Any

import yaml

#: The names of integer parameters, in which a decimal point is probably a thousands separator.
_COUNT_KEY = re.compile(r"n_\w+|\w+_((time)?steps|starts|freq|interval)|\w*(buffer|batch|window)_size|frame_stack")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
#: YAML 1.1 reads ``010`` as 8, and ``1:30`` as 90.
_NON_DECIMAL = re.compile(r"[-+]?(0[\d_]+|[\d_]+(:[\d_.]+)+)")


def find_ambiguous_count(key: str, text: str) -> str | None:
    """Return an error message if ``key`` is an integer parameter and ``text`` has the form ``20.000``."""
    if _COUNT_KEY.fullmatch(key) and _GROUPED_DIGITS.fullmatch(text):
        return (
            f"{key}: {text} is ambiguous, because '.' may be a decimal point or a thousands separator. "
            f"Write an integer without separators, such as {text.replace('.', '')}"
        )
    return None


class NumberLoader(yaml.SafeLoader):
    """A loader that parses ``1e-3`` and ``1e5`` as numbers, and rejects duplicate keys and ambiguous numbers."""

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag.endswith((":int", ":float")) and _NON_DECIMAL.fullmatch(node.value):
            problem = (
                f"{node.value} is ambiguous: YAML reads a leading zero as octal, ':' as base 60, and ',' inside "
                "brackets as the end of a value. Write a decimal number without separators, or quote a string"
            )
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return node

    def construct_exponent(self, node: yaml.ScalarNode) -> int | float:
        number = float(node.value)
        return int(number) if number.is_integer() else number

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
                if problem := self._find_ambiguous_item(key, value):
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node

    @staticmethod
    def _find_ambiguous_item(key: yaml.ScalarNode, value: yaml.Node) -> str | None:
        if not isinstance(value, yaml.ScalarNode):
            return None
        if key.value[:1].isdigit() and value.tag.endswith(":null") and not value.value:
            return f"the key {key.value} has no value: inside braces, ',' ends a value. Write numbers without commas"
        return find_ambiguous_count(key.value, value.value)


NumberLoader.add_implicit_resolver(
    "!exponent", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
NumberLoader.add_constructor("!exponent", NumberLoader.construct_exponent)
