"""What a request demands of its output, as a grammar."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from baton.sampling.grammar import GrammarError, check_grammar
from router.protocol.conversation import Function
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint
from router.text.client_grammars import grammar_rule, structural_tag_rule
from router.text.enforceable import ANY_OBJECT, exact, loosened
from router.text.formats.base import OutputFormat
from router.text.formats.schemas import arguments_schema
from router.text.rules import MAX_GRAMMAR_BYTES, Rules

# Compiling can take time and memory by the square of these, and can't be cancelled.
MAX_PATTERN_CHARS = 16_384
MAX_PROPERTIES = 5000

_MAX_WHOLE_BYTES = 4 * MAX_GRAMMAR_BYTES
"""For a constraint and tools together, in a notation that may be longer than their schemas."""


def build_grammar(
    constraint: Constraint | None,
    output_format: OutputFormat | None,
    required: Sequence[Function],
    tokens: Mapping[str, int],
) -> str:
    """Empty if the output is free. `tokens` are the tokenizer's `markers`. Blocks."""
    functions = list(output_format.functions.values()) if output_format else []
    if not (constraint or required or any(function.strict for function in functions)):
        return ""
    if constraint and not required:
        _check_constraint(constraint)
    rules = Rules(tokens, "tools", _MAX_WHOLE_BYTES)
    if output_format is None:
        assert constraint is not None
        return rules.grammar(_content(rules, constraint))
    tool_format, parallel = output_format.tool_format, output_format.parallel_calls
    answers = []
    if functions:
        enforced = _enforced(required or functions, bool(required))
        calls = tool_format.calls_rule if required or constraint else tool_format.free_rule
        rule = calls(rules, enforced, parallel)
        _check_cost(rules.schemas, "tools")  # A notation can repeat a schema's definitions.
        if rules.costly and _lexeme_fault(rules.costly):
            rules = Rules(tokens, "tools", _MAX_WHOLE_BYTES)
            rules.costly = None
            rule = calls(rules, enforced, parallel)
            _check_cost(rules.schemas, "tools")
        answers.append(rule)
    if constraint and not required:
        answers.append(tool_format.content_rule(rules, _content(rules, constraint)))
    reasoning = tool_format.reasoning_rule(rules, output_format.reasoning)
    return rules.grammar(f"{reasoning} ({' | '.join(answers)})")


def _content(rules: Rules, constraint: Constraint) -> str:
    match constraint.kind:
        case "json":
            return rules.json(exact(constraint.value))
        case "grammar":
            return grammar_rule(rules, constraint.value, constraint.field)
        case "structural_tag":
            return structural_tag_rule(rules, constraint.value, constraint.field)
        case "choice":
            return rules.lexeme(" | ".join(map(json.dumps, constraint.value)))
    if (len(constraint.value) - len(constraint.value.rstrip("\\"))) % 2:
        raise InvalidRequest(constraint.field, "ends in the middle of an escape")
    return rules.lexeme(f"/{regex_to_lark(constraint.value, 'dw')}/")


def _check_constraint(constraint: Constraint) -> None:
    is_text = constraint.kind in ("regex", "grammar")
    shape = {"pattern": constraint.value} if is_text else constraint.value
    _check_cost(shape, constraint.field)
    trial = Rules({}, constraint.field)
    if fault := _fault(trial, [_content(trial, constraint)]):
        raise InvalidRequest(constraint.field, fault)


def _enforced(functions: Sequence[Function], required: bool) -> list[Function]:
    """With the schemas that their calls are held to. Only a strict tool's is a promise."""
    schemas = {
        each.name: exact(arguments_schema(each)) if required or each.strict else ANY_OBJECT
        for each in functions
    }
    _check_cost(list(schemas.values()), "tools")
    if _schema_fault(schemas):
        for function in functions:
            name = function.name
            if (fault := _schema_fault({name: schemas[name]})) and function.strict:
                raise InvalidRequest("tools", f"{name} is strict, but can't be enforced: {fault}")
            if fault:
                loose = loosened(schemas[name])
                schemas[name] = ANY_OBJECT if _schema_fault({name: loose}) else loose
        if fault := _schema_fault(schemas):
            raise InvalidRequest("tools", fault)
    return [each.model_copy(update={"parameters": schemas[each.name]}) for each in functions]


def _schema_fault(schemas: Mapping[str, Any]) -> str:
    """As JSON, so that every format takes the same schemas."""
    trial = Rules({}, "tools")
    return _fault(trial, [f'"{name} " {trial.json(schema)}' for name, schema in schemas.items()])


def _lexeme_fault(bodies: Sequence[str]) -> str:
    trial = Rules({}, "tools", _MAX_WHOLE_BYTES)
    return _fault(trial, [trial.rule(trial.lexeme(body), options="[lazy]") for body in bodies])


def _fault(trial: Rules, options: Sequence[str]) -> str:
    """Why llguidance refuses a choice among these. Empty if it takes them."""
    try:
        check_grammar(trial.grammar(" | ".join(options)))
    except GrammarError as error:
        return str(error)
    return ""


def _check_cost(schemas: object, field: str) -> None:
    unseen = [schemas]
    characters = properties = 0
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, dict):
            unseen += node.values()
            patterns = [node.get("pattern"), *_names(node, "patternProperties")]
            characters += sum(len(each) for each in patterns if isinstance(each, str))
            properties += len(_names(node, "properties") | _names(node, "required"))
    if characters > MAX_PATTERN_CHARS:
        raise InvalidRequest(field, f"has more than {MAX_PATTERN_CHARS} characters of patterns")
    if properties > MAX_PROPERTIES:
        raise InvalidRequest(field, f"has more than {MAX_PROPERTIES} properties")


def _names(schema: Mapping[str, Any], keyword: str) -> set[str]:
    names = schema.get(keyword)
    return {n for n in names if isinstance(n, str)} if isinstance(names, dict | list) else set()
