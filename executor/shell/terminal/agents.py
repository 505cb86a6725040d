"""Coding agents that run whole inside the sandbox: where each finds its model, its key and its own files.

The key stays on the host, and the proxy adds it. The agent's settings are its own, in a folder that lasts.
"""

import json
import os
import shlex
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from pydantic import ValidationError

from executor.guest.terminal_shell import PROMPT_HOOK
from executor.model.errors import InputError, PolicyError
from executor.model.plan import ISOLATED, Decision
from executor.model.spec import ADDITIONS
from executor.policy.network import Credential, Host, Profile
from executor.policy.schema import Policy
from executor.proxy.credentials import PLACEHOLDER

KEPT_FOLDER = f"{ADDITIONS}/terminal"
MODEL_PROFILE = "model"
_HOOK = [{"hooks": [{"type": "command", "command": f"bash {PROMPT_HOOK}", "timeout": 86400}]}]


class ModelAccess(NamedTuple):
    profile: Profile
    # For the sandbox. None holds a secret.
    variables: dict[str, str]


def _unless_there(path: str, content: object) -> str:
    """Shell text that writes a first settings file. The host never opens what the sandbox keeps."""
    place, folder = (
        shlex.quote(f"{KEPT_FOLDER}/{path}"),
        shlex.quote(os.path.dirname(f"{KEPT_FOLDER}/{path}")),
    )
    return f"[[ -e {place} ]] || {{ mkdir -p {folder} && echo {shlex.quote(json.dumps(content))} >{place}; }}"


class Agent:
    name: ClassVar[str]
    url_variable: ClassVar[str]
    default_url: ClassVar[str]
    # Variable -> the header that its key goes in, or None for a bearer token. The first that is set is used.
    keys: ClassVar[dict[str, str | None]]
    how_to_get_a_key: ClassVar[str] = ""
    # Below the base URL. The key is added nowhere else, and a POST only to the patterns given.
    paths: ClassVar[dict[str, tuple[str, ...]]]
    settings: ClassVar[dict[str, str]]
    passed_variables: ClassVar[tuple[str, ...]] = ()

    # The options that a restart keeps, and whether each takes a value. A first prompt must not be given again.
    lasting_options: ClassVar[dict[str, bool]]

    def _lasting(self, given: list[str]) -> list[str]:
        kept = []
        for at, word in enumerate(given[: given.index("--") if "--" in given else None]):
            name, equals, _ = word.partition("=")
            if name in self.lasting_options:
                kept += given[at : at + (2 if self.lasting_options[name] and not equals else 1)]
        return kept

    def preparation(self) -> list[str]:
        """Shell text to run first."""
        return []

    def arguments(self, given: list[str], again: bool, variables: Mapping[str, str]) -> list[str]:
        """With `again`, those that take up the last conversation."""
        raise NotImplementedError

    def access(self, policy: Policy) -> ModelAccess:
        """A policy that has a profile for the model has the say. Otherwise the person's variables do."""
        variables = {name: os.environ[name] for name in self.passed_variables if name in os.environ}
        variables |= self.settings
        if url := os.environ.get(self.url_variable, "").strip().rstrip("/"):
            variables[self.url_variable] = url
        # Naming an agent is the request to reach its model, so only a policy that asks or denies stands in the way.
        reads = policy.gate.external_read
        verdict = Decision.RUN if reads == ISOLATED else Decision(reads)
        if own := policy.profiles.by_name().get(MODEL_PROFILE):
            return ModelAccess(
                own.model_copy(update={"external_read": own.external_read or verdict}), variables
            )
        key = next((name for name in self.keys if os.environ.get(name, "").strip()), None)
        if key is None:
            raise InputError(
                f"{self.name} needs a key for its model, and its login on the host stays out of the sandbox. "
                f"Set {' or '.join(self.keys)}.{self.how_to_get_a_key} The proxy adds it to each request."
            )
        credential = Credential(env=key, header=self.keys[key], unknown_code=True)
        try:
            hosts = tuple(self._host(url, path, credential) for path in self.paths)
        except ValidationError:
            raise PolicyError(
                f"{self.url_variable} must be an http:// or https:// URL with no user, password or query."
            ) from None
        return ModelAccess(
            Profile(hosts=hosts, external_read=verdict, external_write=Decision.DENY), variables
        )

    def _host(self, own_url: str, path: str, credential: Credential) -> Host:
        # The person's own setting may name a server on their own network.
        host = Host(url=(own_url or self.default_url) + path, credential=credential, private=bool(own_url))
        return host.model_copy(
            update={"reads": tuple(f"POST {host.place[1]}{end}" for end in self.paths[path])}
        )


class ClaudeCode(Agent):
    name = "claude"
    url_variable, default_url = "ANTHROPIC_BASE_URL", "https://api.anthropic.com"
    keys: ClassVar = {
        "ANTHROPIC_AUTH_TOKEN": None,
        "ANTHROPIC_API_KEY": "X-Api-Key",
        "CLAUDE_CODE_OAUTH_TOKEN": None,
    }
    how_to_get_a_key = " For a subscription, `claude setup-token` makes the last."
    lasting_options: ClassVar = {
        **dict.fromkeys(("--model", "--permission-mode", "--settings", "--append-system-prompt"), True),
        **dict.fromkeys(
            ("--allowedTools", "--allowed-tools", "--disallowedTools", "--disallowed-tools"), True
        ),
        "--dangerously-skip-permissions": False,
    }
    paths: ClassVar = {"/v1/messages": ("", "/count_tokens"), "/v1/models": ()}
    settings: ClassVar = {"CLAUDE_CONFIG_DIR": KEPT_FOLDER, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    passed_variables = (
        "ANTHROPIC_MODEL",
        *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU")),
    )

    def preparation(self) -> list[str]:
        # Its first-run dialog tries hosts that are not listed, and asks about the placeholder.
        first = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": [PLACEHOLDER[-20:]]}}
        return [_unless_there(".claude.json", first)]

    def arguments(self, given: list[str], again: bool, variables: Mapping[str, str]) -> list[str]:
        hooks = json.dumps({"hooks": {"UserPromptSubmit": _HOOK}})
        return ["--settings", hooks, *([*self._lasting(given), "--continue"] if again else given)]


class Codex(Agent):
    name = "codex"
    url_variable, default_url = "OPENAI_BASE_URL", "https://api.openai.com/v1"
    keys: ClassVar = {"CODEX_API_KEY": None, "OPENAI_API_KEY": None}
    lasting_options: ClassVar = dict.fromkeys(
        ("-m", "--model", "-c", "--config", "-a", "--ask-for-approval"), True
    )
    paths: ClassVar = {"/responses": ("", "/compact"), "/models": ()}
    settings: ClassVar = {"CODEX_HOME": KEPT_FOLDER, "OPENAI_API_KEY": PLACEHOLDER}

    def arguments(self, given: list[str], again: bool, variables: Mapping[str, str]) -> list[str]:
        url = json.dumps(variables.get(self.url_variable, self.default_url))
        options = {
            # The built-in provider would use a WebSocket, which the proxy cannot read.
            "model_provider": '"executor"',
            "model_providers.executor": f'{{name="OpenAI",base_url={url},env_key="OPENAI_API_KEY"}}',
            # Its own sandbox needs namespaces, which ours forbids.
            "sandbox_mode": '"danger-full-access"',
            # Codex runs it once the person has trusted it.
            "hooks.UserPromptSubmit": f'[{{hooks=[{{type="command",command="bash {PROMPT_HOOK}"}}]}}]',
            # These need hosts that are not listed.
            "features.plugins": "false",
            "features.apps": "false",
            "check_for_update_on_startup": "false",
            "analytics.enabled": "false",
        }
        words = [word for name, value in options.items() for word in ("-c", f"{name}={value}")]
        return [*words, *([*self._lasting(given), "resume", "--last"] if again else given)]


class GeminiCli(Agent):
    name = "gemini"
    url_variable, default_url = "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com"
    keys: ClassVar = {"GEMINI_API_KEY": "X-Goog-Api-Key"}
    lasting_options: ClassVar = {
        "-m": True,
        "--model": True,
        "--approval-mode": True,
        "-y": False,
        "--yolo": False,
    }
    paths: ClassVar = {"/v1beta/models": ("/*:generateContent", "/*:streamGenerateContent", "/*:countTokens")}
    settings: ClassVar = {"GEMINI_CLI_HOME": KEPT_FOLDER}
    passed_variables = ("GEMINI_MODEL", "GEMINI_CLI_TRUST_WORKSPACE")

    def preparation(self) -> list[str]:
        first = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "hooks": {"BeforeAgent": _HOOK},
        }
        return [_unless_there(".gemini/settings.json", first)]

    def arguments(self, given: list[str], again: bool, variables: Mapping[str, str]) -> list[str]:
        return [*self._lasting(given), "--resume", "latest"] if again else given


def agent_named(program: str) -> Agent | None:
    name = os.path.basename(program)
    return next((agent() for agent in (ClaudeCode, Codex, GeminiCli) if agent.name == name), None)


def prompt_in(hook_input: str) -> str:
    """What the person said, from what an agent gives its hook."""
    try:
        prompt = json.loads(hook_input)["prompt"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    return prompt.encode(errors="replace").decode().replace("\0", "") if isinstance(prompt, str) else ""
