"""Pairs tool results with their calls. Most templates render no ids, so order must pair them."""

from msgspec.structs import replace

from fireside.templates.conversation import Call, Message


def pair_results(messages: list[Message]) -> list[Message]:
    """Reorder messages so that each turn's results follow it, in the order of its calls.

    Every call gets an id. A result that comes only after a later assistant turn stays where it is.
    """
    ordered: list[Message] = []
    for turn, *following in _group_by_assistant_turn(messages):
        calls = [
            call if call.id else replace(call, id=f"call_{len(ordered)}_{index}")
            for index, call in enumerate(turn.calls)
        ]
        unanswered = dict(enumerate(calls))
        has_ids = any(call.id for call in turn.calls)
        results, others = {}, []
        for message in following:
            index = _find_call(message, unanswered, has_ids) if message.role == "tool" else None
            if index is None:
                others.append(message)
            else:
                results[index] = replace(message, call_id=unanswered.pop(index).id)
        ordered += [replace(turn, calls=calls), *map(results.__getitem__, sorted(results)), *others]
    return ordered


def _group_by_assistant_turn(messages: list[Message]) -> list[list[Message]]:
    """Group each assistant turn with what follows it, joining turns that a client sent split."""
    groups = [messages[:1]]
    for position, message in enumerate(messages[1:], start=1):
        turn = groups[-1][0]
        if message.role != "assistant":
            groups[-1].append(message)
        elif turn.calls and len(groups[-1]) == 1 and position < len(messages) - 1:
            groups[-1][0] = replace(
                turn,
                content=turn.content + message.content,
                thinking=turn.thinking + message.thinking,
                calls=turn.calls + message.calls,
            )
        else:
            groups.append([message])
    return groups


def _find_call(result: Message, unanswered: dict[int, Call], has_ids: bool) -> int | None:
    """The index of a result's call: by id, or with no ids by name, or else the first."""
    if has_ids and result.call_id:
        return next(
            (index for index, call in unanswered.items() if call.id == result.call_id), None
        )
    named = (index for index, call in unanswered.items() if call.name == result.name)
    return next(named, next(iter(unanswered), None))
