"""Pairs tools' results with their calls. Most templates show no ids, so only order says which."""

from msgspec.structs import replace

from fireside.templates.conversation import Call, Message


def paired(messages: list[Message]) -> list[Message]:
    """The messages, with each turn's results right after it and in the order of its calls.

    Every call gets an id. A result that comes only after a later reply stays where it is.
    """
    ordered: list[Message] = []
    for turn, *following in _by_reply(messages):
        calls = [
            call if call.id else replace(call, id=f"call_{len(ordered)}_{number}")
            for number, call in enumerate(turn.calls)
        ]
        waiting = dict(enumerate(calls))
        has_ids = any(call.id for call in turn.calls)
        results, others = {}, []
        for message in following:
            number = _answered(message, waiting, has_ids) if message.role == "tool" else None
            if number is None:
                others.append(message)
            else:
                results[number] = replace(message, call_id=waiting.pop(number).id)
        ordered += [replace(turn, calls=calls), *map(results.__getitem__, sorted(results)), *others]
    return ordered


def _by_reply(messages: list[Message]) -> list[list[Message]]:
    """Each assistant's turn with what follows it. Some clients send one turn as several."""
    groups: list[list[Message]] = []
    for at, message in enumerate(messages):
        if groups and message.role != "assistant":
            groups[-1].append(message)
        elif groups and len(groups[-1]) == 1 and groups[-1][0].calls and at < len(messages) - 1:
            [turn] = groups[-1]
            groups[-1] = [
                replace(
                    turn,
                    content=turn.content + message.content,
                    thinking=turn.thinking + message.thinking,
                    calls=turn.calls + message.calls,
                )
            ]
        else:
            groups.append([message])
    return groups


def _answered(result: Message, waiting: dict[int, Call], has_ids: bool) -> int | None:
    """The call with the result's id. With no ids, the first of its name, or else the first."""
    if has_ids and result.call_id:
        return next((number for number, call in waiting.items() if call.id == result.call_id), None)
    named = (number for number, call in waiting.items() if call.name == result.name)
    return next(named, next(iter(waiting), None))
