"""Simplifications of a recording. None of them changes a bit of its results."""

import collections

from kerasish.replay.recording import Call, Memory, Recording, operands_in


def needed_calls(recording: Recording) -> list[Call]:
    """Drop the calls whose results nothing reads. Random ones stay, so that later draws are the same."""
    wanted = {operand.memory for operand in operands_in(recording.outputs)}
    kept = []
    for call in reversed(recording.calls):
        written = [operand.memory for operand in call.writes]
        if not written or call.is_random or any(memory in wanted or memory.is_external for memory in written):
            kept.append(call)
            wanted.update(operand.memory for operand in call.uses)
    return kept[::-1]


def split_constants(calls: list[Call], inputs: set[Memory]) -> tuple[list[Call], list[Call]]:
    """Return the calls that give the same result every time, and the rest."""
    writers = collections.Counter(memory for call in calls for memory in {out.memory for out in call.writes})
    constants: set[Memory] = set()
    once: list[Call] = []
    always: list[Call] = []
    for call in calls:
        written = {operand.memory for operand in call.writes}
        owns_results = all(writers[m] == 1 and not m.is_external and m not in inputs for m in written)
        reads_constants = all(
            operand.memory in constants or operand.memory in written for operand in call.uses
        )
        if written and owns_results and reads_constants and not call.is_random:
            constants |= written
            once.append(call)
        else:
            always.append(call)
    return once, always


def last_uses(calls: list[Call], survivors: set[Memory]) -> dict[Call, list[Memory]]:
    """Return, for each call, the blocks that nothing needs after it."""
    last = {operand.memory: call for call in calls for operand in (*call.uses, *call.writes)}
    expiring: dict[Call, list[Memory]] = {call: [] for call in calls}
    for memory, call in last.items():
        if memory not in survivors and not memory.is_external:
            expiring[call].append(memory)
    return expiring
