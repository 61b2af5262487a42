"""What a chat template supports and requires. `probe.py` detects it."""

from msgspec import Struct

from fireside.templates.dialects import HERMES, ToolCallFormat


class Capabilities(Struct, frozen=True):
    # Content must be a list of typed blocks, not a string.
    needs_content_blocks: bool = False
    # Extra fields that each user block needs. The request's template variables supply them.
    required_block_fields: tuple[str, ...] = ()
    supports_system_role: bool = True
    # A system message may come after the first turn.
    supports_late_system: bool = True
    # The system message is rendered only if the conversation ends with a user's message.
    system_needs_user_last: bool = False
    needs_alternating_roles: bool = False

    # `tools` may be None, as Transformers passes it.
    accepts_null_tools: bool = True
    # The template renders the tools' definitions. Otherwise a system message describes them.
    renders_tools: bool = True
    call_format: ToolCallFormat = HERMES
    # The template renders `tool_calls`. Otherwise they are formatted into the content.
    renders_calls: bool = True
    # A call's arguments must be JSON text, and a turn with only calls must have None as content.
    needs_string_arguments: bool = False
    needs_null_content: bool = False
    # Each call, or the text before the calls, needs an assistant turn of its own.
    one_call_per_turn: bool = False
    text_in_own_turn: bool = False
    # The template renders the tool role. Otherwise results are sent as a user's message.
    renders_results: bool = True
    # It also renders a result that does not follow its call.
    renders_orphan_results: bool = True
    # Appended to results that are sent as a user's message.
    result_suffix: str = ""
