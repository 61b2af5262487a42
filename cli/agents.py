"""The coding agents that `fireside launch` starts, and the settings that each needs.

Settings may use these variables: $url (without /v1), $key, $model, $ctx, $reply (the tokens
reserved for a reply), $prompt (the rest), $thinks, $vision, $inputs and $file (the path of `file`).
"""

from collections.abc import Mapping
from string import Template

from msgspec import Struct, json


class Agent(Struct, frozen=True, kw_only=True):
    install: str
    # In a smaller context, the agent's system prompt and reserves leave few tokens for the task.
    min_ctx: int
    # Any user of the machine can read a process's arguments, so the key never goes there.
    args: list[str] = []
    env: dict[str, object] = {}
    # JSON for settings that it takes only from a file. The file is temporary.
    file: dict[str, object] = {}


# Agents retry after a few minutes of silence, which a long prefill or a queue can take. They need
# no timeout here, since the server closes the connection if it fails.
TIMEOUT_S = 24 * 60 * 60
TIMEOUT_MS = 1000 * TIMEOUT_S

# opencode's built-in agents. Each is overridden, since the user's settings may give it a model.
OPENCODE_ROLES = ["build", "plan", "general", "explore", "title", "summary", "compaction"]

AGENTS = {
    "claude": Agent(
        install="npm install -g @anthropic-ai/claude-code",
        min_ctx=65536,
        env={
            "ANTHROPIC_BASE_URL": "$url",
            "ANTHROPIC_AUTH_TOKEN": "$key",
            "ANTHROPIC_API_KEY": "",
            "ANTHROPIC_MODEL": "$model",
            "ANTHROPIC_DEFAULT_OPUS_MODEL": "$model",
            "ANTHROPIC_DEFAULT_SONNET_MODEL": "$model",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "$model",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "$ctx",
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "$reply",
            "API_TIMEOUT_MS": TIMEOUT_MS,
            "API_FORCE_IDLE_TIMEOUT": "0",
            "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": TIMEOUT_MS,
            "CLAUDE_ENABLE_BYTE_WATCHDOG": "0",
            "CLAUDE_ENABLE_STREAM_WATCHDOG": "0",
            # Without these, a gateway or cloud that the user has configured would get the prompts.
            "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
            "CLAUDE_CODE_USE_BEDROCK": "",
            "CLAUDE_CODE_USE_FOUNDRY": "",
            "CLAUDE_CODE_USE_VERTEX": "",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
    ),
    "codex": Agent(
        install="npm install -g @openai/codex",
        min_ctx=32768,
        args=[
            "--config=model=$model",
            "--config=model_context_window=$ctx",
            # Codex compacts at 90%, which one tool result can overshoot in a small context.
            "--config=model_auto_compact_token_limit=$prompt",
            "--config=model_provider=fireside",
            "--config=model_providers.fireside.name=fireside",
            "--config=model_providers.fireside.base_url=$url/v1",
            "--config=model_providers.fireside.env_key=FIRESIDE_LAUNCH_KEY",
            f"--config=model_providers.fireside.stream_idle_timeout_ms={TIMEOUT_MS}",
            "--config=web_search=disabled",
            "--config=analytics.enabled=false",
        ],
        env={"FIRESIDE_LAUNCH_KEY": "$key"},
    ),
    "opencode": Agent(
        install="npm install -g opencode-ai",
        min_ctx=32768,
        env={
            "OPENCODE_CONFIG_CONTENT": {
                "model": "fireside/$model",
                "small_model": "fireside/$model",
                "agent": {name: {"model": "fireside/$model"} for name in OPENCODE_ROLES},
                "enabled_providers": ["fireside"],
                "provider": {
                    "fireside": {
                        "npm": "@ai-sdk/openai-compatible",
                        "options": {
                            "baseURL": "$url/v1",
                            "apiKey": "$key",
                            "timeout": False,
                            "headerTimeout": TIMEOUT_MS,
                            "chunkTimeout": TIMEOUT_MS,
                        },
                        "models": {
                            "$model": {
                                "limit": {"context": "$ctx", "output": "$reply"},
                                "reasoning": "$thinks",
                                "modalities": {"input": "$inputs", "output": ["text"]},
                            }
                        },
                    }
                },
            }
        },
    ),
    "aider": Agent(
        install="uv tool install --python 3.12 aider-chat",
        min_ctx=16384,
        args=[
            "--openai-api-base=$url/v1",
            # An OPENAI_BASE_URL in the user's shell or .env would override --openai-api-base.
            "--set-env=OPENAI_BASE_URL=$url/v1",
            "--model=openai/$model",
            "--weak-model=openai/$model",
            "--editor-model=openai/$model",
            "--model-metadata-file=$file",
            f"--timeout={TIMEOUT_S}",
            "--no-analytics",
        ],
        # A project's .env would replace OPENAI_API_KEY, but leaves this name alone.
        env={"AIDER_OPENAI_API_KEY": "$key", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        file={
            "openai/$model": {
                "litellm_provider": "openai",
                "mode": "chat",
                "max_input_tokens": "$prompt",
                "max_output_tokens": "$reply",
                "supports_vision": "$vision",
            }
        },
    ),
}


def render(template: object, variables: Mapping[str, object]) -> str:
    """Substitute the variables in a setting. Anything but a string is returned as JSON."""
    value = _substitute(template, variables)
    return value if isinstance(value, str) else json.encode(value).decode()


def _substitute(template: object, variables: Mapping[str, object]) -> object:
    match template:
        case dict():
            return {
                _substitute(key, variables): _substitute(value, variables)
                for key, value in template.items()
            }
        # A placeholder that stands alone keeps its type.
        case str() if template.startswith("$") and template[1:] in variables:
            return variables[template[1:]]
        case str():
            return Template(template).substitute(variables)
    return template
